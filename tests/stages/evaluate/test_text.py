"""`evaluate.data` against plain transformers, and what it caches."""

import csv
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

import pipeline
from stages.evaluate.options import TextOptions
from stages.evaluate.report import judge
from stages.evaluate.settings import Budgets
from stages.evaluate.text import measure_text
from stages.evaluate.windows import ScoredPassage, TextWindow, TextWindows, cut_text
from stages.lib.runtime.text.codec import TextCodec
from tests.support.checkpoints import pretrained

TEXT = "".join(f"Line {n} of the notes tells of {n * 37 % 11} <b>sheep</b> | goats.\n" for n in range(1, 9))
TURNS = [{"role": "user", "content": "How many?"}, {"role": "assistant", "content": "Seven, or so."}]
PUBLISHED = ["*.json", "*.txt", "*.safetensors"]
ONLY = ("until=evaluate", "ctx_len=96", "prefill_seq_len=32")


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes.txt").write_text(TEXT)
    return tmp_path / "notes.txt"


def by_the_rule(token_ids, window):
    return [token_ids[start : start + window] for start in range(0, len(token_ids) - 1, window - 1)]


def transformers_logits(folder, windows):
    """Return the logits that predict each window's tokens but its first, and transformers' perplexity."""
    model = pretrained(folder)
    with torch.no_grad():
        outputs = [model(ids, labels=ids, use_cache=False) for ids in (torch.tensor([w]) for w in windows)]
    loss = np.average([output.loss.item() for output in outputs], weights=[len(w) - 1 for w in windows])
    return torch.cat([output.logits[0, :-1] for output in outputs]), math.exp(loss)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("llama", []), ("gemma2", ["batch_size=2"]), ("granite", [])],  # The last two cap and scale logits.
)
def test_the_perplexity_of_a_text_longer_than_the_context(build, checkpoint, notes, model_type, overrides):
    folder = checkpoint(model_type)
    token_ids = AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"]
    _, expected = transformers_logits(folder, windows := by_the_rule(token_ids, 96))
    found = build(f"model={folder}", f"evaluate.data={notes}", *ONLY, *overrides).evaluation
    assert (found["tokens"], found["windows"]) == (len(token_ids) - 1, len(windows))
    assert len(windows) > 2
    assert found["perplexity"] == pytest.approx(expected, rel=1e-5)
    assert found["original_perplexity"] == pytest.approx(expected, rel=1e-5)
    assert (found["kl"] < 1e-9, found["top1"]) == (True, 1)


@pytest.mark.slow
def test_the_perplexity_of_a_real_model(build, cli, notes):
    source = cli("model=smollm2_135m", "--cfg", "job", "--json").json["configs"][0]["model"]
    folder = snapshot_download(source["source"], revision=source["revision"], allow_patterns=PUBLISHED)
    windows = by_the_rule(AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"], 96)
    found = build("model=smollm2_135m", f"evaluate.data={notes}", *ONLY).evaluation
    assert found["windows"] == len(windows) > 1
    # transformers' own loss sums the vocabulary in float32, which can be off by more than the tolerance.
    logits, _ = transformers_logits(folder, windows)
    targets = torch.tensor([token for window in windows for token in window[1:]])
    expected = torch.nn.functional.cross_entropy(logits.double(), targets).exp().item()
    assert found["perplexity"] == pytest.approx(expected, rel=1e-5)


def test_each_record_starts_afresh_and_a_conversation_goes_through_the_template(build, checkpoint, tmp_path):
    folder, data = checkpoint("llama"), tmp_path / "data.jsonl"
    data.write_text("\n".join(map(json.dumps, [{"text": TEXT[:50]}, {"messages": TURNS}, {"text": "x"}])))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    rows = [tokenizer(TEXT[:50])["input_ids"], tokenizer.apply_chat_template(TURNS)["input_ids"]]
    found = build(f"model={folder}", f"evaluate.data={data}", *ONLY).evaluation
    assert found["perplexity"] == pytest.approx(transformers_logits(folder, rows)[1], rel=1e-5)
    assert {passage["where"] for passage in found["worst_passages"]} == {"line 1", "line 2"}


def test_the_divergence_its_error_and_the_worst_passage(build, checkpoint, notes):
    folder = checkpoint("llama")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    windows = by_the_rule(tokenizer(TEXT)["input_ids"][:161], 33)  # Each is one passage.
    limits = ("evaluate.window=33", "evaluate.max_tokens=160")
    built = build(f"model={folder}", "precision=int4", f"evaluate.data={notes}", *limits, *ONLY)
    with pipeline.load_program(built.step("compile").path) as program:
        actual = torch.from_numpy(program.logits([w[:n] for w in windows for n in range(1, 33)]))
    original = transformers_logits(folder, windows)[0]
    kl = (original.softmax(-1) * (original.log_softmax(-1) - actual.log_softmax(-1))).sum(-1)
    passages, found = kl.reshape(5, 32).mean(1), built.evaluation
    assert found["kl"] == pytest.approx(kl.mean().item(), rel=1e-2)
    assert found["kl_error"] == pytest.approx(passages.std().item() / math.sqrt(5), rel=5e-2)
    assert found["top1"] == pytest.approx((actual.argmax(-1) == original.argmax(-1)).numpy().mean(), abs=0.01)
    worst = int(passages.argmax())
    assert found["worst_passages"][0]["text"] == tokenizer.decode(windows[worst][1:])
    line = 1 + tokenizer.decode([token for w in windows[:worst] for token in w[1:]]).count("\n")
    assert found["worst_passages"][0]["where"] == f"line {line}"


def test_every_window_starts_with_the_token_that_the_tokenizer_puts_first(checkpoint, notes, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint("llama"), bos_token="<|endoftext|>")
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("B $A", special_tokens=[("B", bos)])
    token_ids = tokenizer(TEXT)["input_ids"]
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    first, second, *rest = cut_text(
        notes, TextCodec(tmp_path), 512, TextOptions(50), pipeline.Progress()
    ).windows
    assert (first.context, second.context, len(second.scored)) == ([bos], [bos, token_ids[49]], 48)
    assert [token for window in (first, second, *rest) for token in window.scored] == token_ids[1:]


def test_logits_that_overflow_fail_without_any_budget():
    def extend(spans, logits="last"):
        return {slot: np.full((len(span), 4), np.nan, np.float32) for slot, span in spans.items()}

    sequences = SimpleNamespace(slots=1, chunk_length=8, release_all=lambda: None, extend=extend)
    original = SimpleNamespace(logits=lambda start, stop: np.zeros((stop - start, 4), np.float32))
    text = TextWindows([TextWindow([0], [1, 2], [ScoredPassage("line 1", "ab", 2)])])
    program = SimpleNamespace(sequences=sequences, runner="a toy")
    with pytest.raises(pipeline.ValidationError, match="NaN or infinity") as raised:
        judge(measure_text(program, text, original, pipeline.Progress()), None, Budgets(), "")
    report = json.loads(json.dumps(raised.value.report, allow_nan=False))
    assert (report["perplexity"], report["kl"], report["original_perplexity"]) == (
        None,
        None,
        pytest.approx(4),
    )


def test_only_what_changed_is_measured_again(checkpoint, tmp_path, journal):
    def runs(name, *overrides):
        journal.labels.clear()
        given = (f"model={checkpoint('llama')}", f"evaluate.data={tmp_path / name}", *ONLY, *overrides)
        result = pipeline.build(given, multirun=True, progress=journal)
        counts = journal.count("Running transformers"), journal.count("Running the program on")
        return *counts, result.builds[-1].step("evaluate").status

    for name, text in {"a.txt": "Short enough.", "copy.txt": "Short enough.", "b.txt": "Another."}.items():
        (tmp_path / name).write_text(text)
    assert runs("a.txt", "precision=fp32,int4", "ctx_len=96,64")[:2] == (1, 4)
    assert runs("copy.txt") == (0, 0, "cached")
    assert journal.labels == []
    assert runs("a.txt", "evaluate.max_kl=1") == (0, 0, "built")
    assert runs("a.txt", "evaluate.max_perplexity=1") == (0, 0, "failed")
    assert runs("a.txt", "evaluate.max_tokens=3") == (1, 1, "built")
    (tmp_path / "b.txt").replace(tmp_path / "a.txt")
    assert runs("a.txt") == (1, 1, "built")


def test_repeated_records_do_not_shrink_the_standard_error(build, checkpoint, tmp_path):
    def error(repeats):
        (path := tmp_path / f"{repeats}.jsonl").write_text(
            "\n".join(map(json.dumps, TEXT.splitlines() * repeats))
        )
        return build(f"model={checkpoint('llama')}", f"evaluate.data={path}", *ONLY).evaluation[
            "perplexity_error"
        ]

    assert error(4) == pytest.approx(error(1), rel=1e-4)


def test_a_sweep_is_gated_and_reported(cli, checkpoint, notes, tmp_path):
    reports = [word for suffix in ("html", "md", "csv") for word in ("--report", tmp_path / f"r.{suffix}")]
    given = (f"model={checkpoint('llama')}", f"evaluate.data={notes}", "evaluate.max_kl=1e-6", *ONLY)
    ran = cli("evaluate", "-m", "precision=fp32,int4", *given, "evaluate.min_top1=1", "--json", *reports)
    exact, rounded = (each["evaluation"] for each in ran.json["builds"])
    assert (ran.status, exact["ok"], rounded["ok"]) == (1, True, False)
    assert "misses evaluate.max_kl=1e-06" in ran.stderr and "misses evaluate.min_top1=1" in ran.stderr
    assert "Calibrate it with quantize.calibration=self" in ran.stderr
    assert ran.stderr.count("The passages that suffered most") == 1
    page = (tmp_path / "r.html").read_text()
    assert ("KL divergence against size" in page, page.count("<circle")) == (True, 5)
    assert "&lt;b&gt;sheep" in page and "<b>sheep" not in page
    assert not any("sheep" in (tmp_path / name).read_text() for name in ("r.md", "r.csv"))
    with (tmp_path / "r.csv").open() as stream:
        large, small = csv.DictReader(stream)
    assert float(small["evaluation_kl"]) == rounded["kl"]
    assert int(small["evaluation_size_bytes"]) < int(large["evaluation_size_bytes"]) / 2


def test_a_pack_has_the_figures_and_not_the_text(cli, checkpoint, notes, tmp_path):
    given = (f"model={checkpoint('llama')}", f"evaluate.data={notes}", *ONLY[1:])
    (built,) = cli("pack", *given, "--out", tmp_path / "pack", "--json").json["builds"]
    assert "sheep" in str(built["evaluation"].pop("worst_passages"))
    assert json.loads((tmp_path / "pack/evaluation.json").read_text()) == built["evaluation"]
    assert not any(b"sheep" in path.read_bytes() for path in (tmp_path / "pack").rglob("*.json"))


def test_without_a_card_the_compilers_rounding_is_simulated(build, checkpoint, notes):
    given = (f"model={checkpoint('llama')}", "hw=ai100", f"evaluate.data={notes}", "evaluate.max_tokens=40")
    half = build(*given, *ONLY, "mode=disaggregated", "full_batch_size=2", "evaluate.window=12").evaluation
    narrow = build(*given, *ONLY, "precision=mxfp6").evaluation
    assert "not a card" in narrow["runner"]
    assert 0 < half["kl"] < 1e-4 and narrow["kl"] > 20 * half["kl"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "nothing to evaluate on"),
        (["evaluate.data=absent.txt"], "does not exist"),
        (["evaluate.data=/dev/null"], "is not a regular file"),
        (["evaluate.data=empty.txt"], "empty.txt, line 1: the file is empty"),
        (["evaluate.data=broken.jsonl"], "broken.jsonl, line 2: the record that starts here is not valid"),
        (["evaluate.data=other.jsonl"], "other.jsonl, line 1: the record has no field 'text'"),
        (["evaluate.data=other.jsonl", "evaluate.field=body"], "no text has two tokens"),
        (["evaluate.data=other.jsonl", "evaluate.window=97"], "Raise ctx_len"),
        (["evaluate.data=other.jsonl", "evaluate.min_top1=90"], "a share from 0 to 1"),
        (["evaluate.data=other.jsonl", "until=compile"], "needs evaluate"),
        (["evaluate.max_kl=0.1"], "Add evaluate.data=FILE"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_built(
    cli, checkpoint, tmp_path, monkeypatch, overrides, message
):
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "empty.txt": "",
        "broken.jsonl": '"a"\n{"text',
        "other.jsonl": '{"body": "x"}',
    }.items():
        (tmp_path / name).write_text(text)
    ran = cli("evaluate", f"model={checkpoint('llama')}", *ONLY, "precision=int8", *overrides)
    assert (ran.status, message in ran.stderr, "Building export" in ran.stderr) == (2, True, False)


def test_a_build_that_asks_for_no_evaluation_shows_none(cli, checkpoint):
    for model in (checkpoint("llama"), "absent/"):
        ran = cli(f"model={model}", "ctx_len=96", "prefill_seq_len=32", "--json")
        assert ran.json["builds"][0]["stages"]
        assert '"evaluat' not in ran.stdout
