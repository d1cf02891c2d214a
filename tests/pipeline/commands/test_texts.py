"""The commands embed, rerank and classify, and evaluate for those uses."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import pipeline
from stages.lib.uses.embed.agreement import agreement as vector_agreement
from stages.lib.uses.rerank.agreement import agreement as rank_agreement
from stages.lib.uses.shared import streaming

pytestmark = pytest.mark.slow
TEXTS = ["One, or two.", "Zwölf", "x" * 100, 'A "quoted" word', "The last"]


@pytest.fixture(scope="module")
def pack(cli, text_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs") / "embedder"
    assert cli("pack", f"model={text_model('embed/bert')}", "--out", folder).status == 0
    return folder


@pytest.fixture(scope="module")
def vectors(pack):
    with pipeline.load_program(pack) as program:
        return program.embed(TEXTS).vectors


def write(path, texts):
    quoted = [text.replace('"', '""') for text in texts]
    match path.name:
        case "windows.txt":
            path.write_bytes("".join(f"{text}\r\n" for text in texts).encode("utf-16"))
        case "texts.txt":
            path.write_text("\n".join(texts), "utf-8-sig")
        case "texts.jsonl":
            path.write_text("".join(f"{json.dumps({'id': 1, 'text': text})}\n\n" for text in texts))
        case "texts.json":
            path.write_text(json.dumps(texts, indent=1))
        case "texts.csv":
            path.write_text("".join(["id;Text\n", *(f'7;"{text}"\n' for text in quoted)]))
        case "texts.parquet":
            pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path)
    return path


@pytest.mark.parametrize(
    "name", ["windows.txt", "texts.txt", "texts.jsonl", "texts.json", "texts.csv", "texts.parquet"]
)
def test_a_file_is_streamed_in_pieces(cli, pack, vectors, tmp_path, monkeypatch, name):
    monkeypatch.setattr(streaming, "_MOST_TEXTS", 2)
    ran = cli(
        "embed", "--program", pack, "--input", write(tmp_path / name, TEXTS), "--out", tmp_path / "v.npy"
    )
    assert ran.status == 0 and "Cut 1 of 5 texts to 72 tokens" in ran.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "v.npy"), vectors)


def test_each_form_of_output(cli, pack, vectors, tmp_path):
    words = ["embed", "--program", pack, *(word for text in TEXTS for word in ("--text", text))]
    assert cli(*words, "--out", tmp_path / "v.parquet").status == 0
    assert pyarrow.parquet.read_table(tmp_path / "v.parquet").to_pydict() == {
        "text": TEXTS,
        "embedding": vectors.tolist(),
        "truncated": [False, False, True, False, False],
    }
    assert list(map(json.loads, cli(*words).stdout.splitlines())) == vectors.tolist()
    document = cli(*words, "--json", "--dimensions", 4).json
    assert np.shape(document["vectors"]) == (5, 4) and document["truncated"] == 1


@pytest.mark.parametrize(
    ("name", "content", "words", "message"),
    [
        ("a.txt", b"a\nb\n" + b"x" * 100, ["--no-truncate"], "a.txt, line 3: the text has 102 tokens"),
        ("a.txt", b"a\nb\n\xff\n", [], "a.txt, line 3: this is not UTF-8"),
        ("a.txt", b"a\n", ["--field", "body"], "is not a record with the field 'body'"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b"}\n{"text": \n', [], "a.jsonl, line 3: the record that"),
        ("a.jsonl", b'{"body": "a"}\n', [], "only 'body'. Add it, or name another with --field"),
        ("a.jsonl", b'{"text": 7}\n', [], "7 is not a text"),
        ("a.xlsx", b"", [], "is a .xlsx file"),
    ],
    ids=range(7),
)
def test_a_bad_file_leaves_the_old_output(cli, pack, tmp_path, monkeypatch, name, content, words, message):
    monkeypatch.setattr(streaming, "_MOST_TEXTS", 2)
    (tmp_path / name).write_bytes(content)
    (out := tmp_path / "v.npy").write_text("old")
    ran = cli("embed", "--program", pack, "--input", tmp_path / name, "--out", out, *words)
    assert ran.status == 2 and message in ran.stderr
    assert out.read_text() == "old" and len(list(tmp_path.iterdir())) == 2


def test_rerank_and_classify_give_the_programs_results(cli, build, text_model, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_MOST_TEXTS", 2)
    texts = "--input", write(tmp_path / "texts.txt", TEXTS)
    reranker, classifier = (f"model={text_model(name)}" for name in ("rerank/bert", "classify/distilbert"))
    with pipeline.load_program(build(reranker).programs["text_qpc_path"]) as program:
        ranking = program.rerank("Which?", TEXTS)
    assert list(ranking.order) == np.argsort(-ranking.scores).tolist()
    results = cli("rerank", reranker, "--query", "Which?", *texts, "--top", 3, "--json").json["results"]
    assert results == [
        {"index": at, "score": ranking.scores[at], "document": TEXTS[at]} for at in ranking.order[:3]
    ]
    with pipeline.load_program(build(classifier).programs["text_qpc_path"]) as program:
        found = program.classify(TEXTS)
    lines = [f"{label}\t{row.max():.4f}" for label, row in zip(found.labels, found.scores, strict=True)]
    assert cli("classify", classifier, *texts).stdout.splitlines() == lines


def test_a_command_refuses_another_use(cli, pack):
    for words in (["classify", "--program", pack], ["embed", "model=llama"]):
        ran = cli(*words, "--text", "Hello")
        assert ran.status == 2 and "This command needs a model whose use is" in ran.stderr


def test_evaluate_measures_vectors_and_holds_them_to_budgets(cli, text_model, tmp_path):
    data = write(tmp_path / "texts.txt", [f"Text {number**3} of mine" for number in range(24)])
    words = "evaluate", f"model={text_model('embed/qwen3')}", f"evaluate.data={data}"
    exact = cli(*words, "evaluate.min_cosine=0.999999", "evaluate.min_neighbours=1", "--json")
    assert exact.status == 0 and exact.json["builds"][0]["evaluation"]["texts"] == 24
    rounded = cli(
        *words,
        "precision=int8",
        "batch_size=2",
        "evaluate.min_cosine=0.999999",
        "--report",
        tmp_path / "r.md",
    )
    assert rounded.status == 1 and "which misses evaluate.min_cosine=0.999999" in rounded.stderr
    assert (
        "Overlap of nearest neighbours" in rounded.stdout and "Mean cosine" in (tmp_path / "r.md").read_text()
    )
    for key in ("min_order", "max_kl"):
        assert "does not apply to a model whose use is 'embed'" in cli(*words, f"evaluate.{key}=1").stderr


def test_evaluate_measures_rankings_and_labels(cli, text_model, tmp_path):
    records = [{"query": "A?", "documents": TEXTS}, *({"query": "B?", "text": text} for text in TEXTS)]
    (pairs := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    for name, data, texts, figures in (
        ("rerank/bert", pairs, 10, {"top1": 1, "order": 1}),
        ("classify/distilbert", write(tmp_path / "texts.txt", TEXTS), 5, {"top1": 1}),
    ):
        ran = cli(
            "evaluate", f"model={text_model(name)}", f"evaluate.data={data}", "evaluate.min_top1=1", "--json"
        )
        report = ran.json["builds"][0]["evaluation"]
        assert (ran.status, report["texts"], report["figures"]) == (0, texts, figures)


def test_the_figures_are_those_of_worked_cases():
    angles = np.array([[0, 0.1, 1, 1.1], [0, 0.1, 1, 0.15]])
    original, actual = np.stack([np.cos(angles), np.sin(angles)], -1)
    # The last text moves to the second, which changes the nearest neighbour of the second and its own.
    figures = {"cosine": (3 + np.cos(0.95)) / 4, "least_cosine": np.cos(0.95), "neighbours": 0.5}
    assert vector_agreement(actual, original) == pytest.approx(figures)
    actual, original = np.array([[3, 1, 2, 1, 2], [3, 2, 1, 2, 1]])[..., None]
    assert rank_agreement(actual, original, np.array([0, 0, 0, 1, 1])) == {"top1": 0.5, "order": 0.5}
