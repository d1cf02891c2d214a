"""A program against the harness's own `hf` model, on local tasks of each kind."""

import json
import socket
from pathlib import Path

import pytest
import yaml

import pipeline
from stages.evaluate.options import Suite
from stages.evaluate.task_files import files_of
from tests.support.checkpoints import edit_json, miniature, short_hybrid

pytest.importorskip("lm_eval", reason="the eval extra is not installed")

from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from pipeline.harness import ProgramLM

CTX_LEN = 96
SHAPES = (f"ctx_len={CTX_LEN}", "prefill_seq_len=32")
ROWS = [
    {"question": "Is it so? " * (3 * n + 1), "choices": ["yes", "no", "it is not known"], "label": n % 3}
    for n in range(6)
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "likely": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{choices[label]}}",
        "metric_list": [{"metric": "perplexity", "aggregation": "mean", "higher_is_better": False}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "num_fewshot": 0,
        "doc_to_text": "",
        "doc_to_target": "{{question}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "checksum", "aggregation": "mean", "higher_is_better": True}],
    },
}
FILES = [f"tasks/{name}.yaml" for name in TASKS]
ALL = f"evaluate.tasks=[{','.join(FILES)}]"
CHECKSUM = "def checksum(doc, results):\n    return {'checksum': float(sum(results[0].encode()))}\n"


@pytest.fixture(autouse=True)
def tasks(tmp_path, monkeypatch):
    """Task files in the working folder. Nothing may look for another machine, even to count a download."""
    monkeypatch.chdir(tmp_path)
    looked_up = []

    def refuse(host, *_, **__):
        looked_up.append(host)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    Path("tasks").mkdir()
    Path("quiz.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    data = {"data_files": {"test": "quiz.jsonl"}, "cache_dir": "datasets"}
    base = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "question"}
    Path("tasks/base").write_text(yaml.safe_dump(base))
    Path("tasks/scoring.py").write_text(CHECKSUM)
    for name, task in TASKS.items():
        function = "process_results: !function scoring.checksum\n" * (name == "write")
        Path(f"tasks/{name}.yaml").write_text(
            yaml.safe_dump({"task": name, "include": "base", **task}) + function
        )
    yield
    assert looked_up == []


def hf_model(folder, **options):
    return HFLM(str(folder), dtype="float32", device="cpu", max_length=CTX_LEN - 1, **options)


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


@pytest.mark.parametrize("options", [{}, {"num_fewshot": 1, "apply_chat_template": True, "limit": 4}])
def test_the_scores_are_those_of_the_harnesss_own_model(build, checkpoint, journal, monkeypatch, options):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It takes seconds.
    folder, manager = checkpoint("llama"), TaskManager(include_defaults=False)
    expected = simple_evaluate(hf_model(folder), tasks=FILES, task_manager=manager, **options)["results"]
    given = (f"evaluate.{key}={value}" for key, value in options.items())
    found = build(f"model={folder}", *SHAPES, "until=evaluate", ALL, *given, progress=journal).evaluation
    assert len(found["tasks"]) == 5
    for score in found["tasks"]:
        own = expected[score["task"]]
        assert score["value"] == pytest.approx(own[f"{score['metric']},none"], rel=1e-5)
        error = own[f"{score['metric']}_stderr,none"]
        assert score["error"] == (None if error == "N/A" else pytest.approx(error, rel=1e-3))
        assert score["samples"] == options.get("limit", len(ROWS))
    assert expected["write"]["checksum,none"] > 0
    assert found["cut_prompts"] > 0
    assert any("prompts lose their start" in note for note in journal.notes)


def test_each_answer_of_a_hybrid_model_with_several_slots(build, tmp_path):
    folder = short_hybrid(tmp_path)
    built = build(f"model={folder}", "model.vision=false", *SHAPES, "batch_size=2", "until=compile")
    theirs = hf_model(folder)
    contexts = ["", "One", "One and two", "Then, " * 9]
    pairs = requests(*((context, answer) for context in contexts for answer in (" a", " or else not")))
    prompts = requests(*((context, {"until": ["t"], "max_gen_toks": 6}) for context in contexts[1:]))
    with pipeline.load_program(built.step("compile").path) as program:
        ours = ProgramLM(program)
        assert ours.generate_until(prompts) == theirs.generate_until(prompts)
        for found, expected in zip(ours.loglikelihood(pairs), theirs.loglikelihood(pairs), strict=True):
            assert found == (pytest.approx(expected[0], rel=1e-4), expected[1])
        with pytest.raises(pipeline.UnsupportedError, match="num_beams=4"):
            ours.generate_until(requests(("a", {"num_beams": 4, "max_gen_toks": 4})))
        with pytest.raises(pipeline.InputError, match="ctx_len is 96"):
            ours.generate_until(requests(("a", {"max_gen_toks": 256})))


def test_a_task_counts_by_all_its_files_and_a_budget_gates_it(cli, checkpoint):
    def run(*overrides):
        named = ("evaluate.tasks=choose", "evaluate.include_path=tasks", "until=evaluate")
        return cli("evaluate", f"model={checkpoint('llama')}", *SHAPES, *named, *overrides)

    expected = ["quiz.jsonl", "tasks/base", "tasks/scoring.py", "tasks/write.yaml"]
    assert files_of(Suite(("tasks/write.yaml",))) == list(map(Path, expected))
    first = run("evaluate.min_scores.choose.acc=0", "--report", "r.html")
    assert (first.status, "Scoring tokens" in first.stderr, "choose acc_norm" in first.stdout) == (
        0,
        True,
        True,
    )
    assert "choose acc against size" in Path("r.html").read_text()
    missed = run("evaluate.min_scores.choose.acc=0.99")
    assert (missed.status, "Scoring tokens" in missed.stderr) == (1, False)
    assert "misses evaluate.min_scores.choose.acc=0.99" in missed.stderr
    assert "Did you mean choose.acc?" in run("evaluate.min_scores.chose.acc=0.1").stderr
    Path("quiz.jsonl").write_text(json.dumps(ROWS[0]))
    assert run("--json").json["builds"][0]["evaluation"]["tasks"][0]["samples"] == 1


def test_generation_applies_the_checkpoints_own_penalty(build, tmp_path):
    folder = miniature("llama", tmp_path)
    prompts = requests(("One and two", {"until": ["\0\0"], "max_gen_toks": 40}))
    plain = hf_model(folder).generate_until(prompts)
    (folder / "generation_config.json").write_text('{"repetition_penalty": 0.5}')
    with pipeline.load_program(
        build(f"model={folder}", *SHAPES, "until=compile").step("compile").path
    ) as program:
        assert ProgramLM(program).generate_until(prompts) == hf_model(folder).generate_until(prompts) != plain


@pytest.fixture(scope="module")
def reasoner(tmp_path_factory):
    folder = miniature("llama", tmp_path_factory.mktemp("reasoner"))
    (folder / "chat_template.jinja").write_text(
        "{% for each in messages %}"
        "{{ raise_exception('No system role') if each.role == 'system' else each.content }}|"
        "{% endfor %}"
        "{{ '<think></think>' if enable_thinking is false else '<think>' }}"
    )
    return folder


def test_a_template_that_reasons_and_has_no_system_role(cli, reasoner, monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    with Path("tasks/base").open("a") as base:
        base.write("description: Be brief.\n")

    def run(task, *overrides):
        given = (f"evaluate.tasks=tasks/{task}.yaml", "evaluate.apply_chat_template=true", "evaluate.limit=2")
        return cli(f"model={reasoner}", *SHAPES, "until=evaluate", *given, *overrides, "--json")

    for task, settings in (("likely", {}), ("write", {"max_gen_toks": 3})):
        expected = simple_evaluate(
            hf_model(reasoner, enable_thinking=False),
            tasks=[f"tasks/{task}.yaml"],
            task_manager=TaskManager(include_defaults=False),
            apply_chat_template=True,
            limit=2,
            gen_kwargs=settings,
        )["results"][task]
        ran = run(task, "evaluate.enable_thinking=false", *(f"evaluate.gen_kwargs.{k}=3" for k in settings))
        (score,) = ran.json["builds"][0]["evaluation"]["tasks"]
        assert score["value"] == pytest.approx(expected[f"{score['metric']},none"], rel=1e-4)
        assert "tasks lose their descriptions" in ran.stderr
    assert "Set evaluate.enable_thinking=false" in run("likely").stderr
    assert "2 answers were cut before </think>" in run("write").stderr


def test_an_answer_follows_the_reasoning_and_only_there_do_stop_strings_count(build, reasoner):
    def answer(model, *until):
        return model.generate_until(requests(("One and two", {"until": [*until], "max_gen_toks": 30})))[0]

    built = build(f"model={reasoner}", *SHAPES, "until=compile")
    with pipeline.load_program(built.step("compile").path) as program:
        text = answer(ProgramLM(program))
        once = [letter for letter in text if text.count(letter) == 1 and letter.isalpha()]
        early, end, late = once[0], once[1], once[-1]
        expected = text[text.index(end) + 1 : text.index(late)].lstrip()
        assert answer(ProgramLM(program, think_end_token=end), early, late) == expected != ""
        assert answer(hf_model(reasoner, think_end_token=end), late) == expected


def test_the_tokenizers_name_tells_templates_and_their_arguments_apart(build, checkpoint, reasoner):
    def name(folder, *overrides, **options):
        built = build(f"model={folder}", *SHAPES, "until=compile", *overrides)
        with pipeline.load_program(built.step("compile").path) as program:
            return ProgramLM(program, **options).tokenizer_name

    assert len({name(checkpoint("llama")), name(reasoner), name(reasoner, enable_thinking=False)}) == 3
    assert name(reasoner) == name(reasoner, "precision=int8")


def test_a_task_gets_the_tokenizer_as_rulers_do_and_runs_no_code_of_the_checkpoints(build, tmp_path):
    folder = miniature("llama", tmp_path)
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "Owner/Name--own.Own"]})
    Path("tasks/sized.py").write_text(
        "import datasets\n"
        "from lm_eval.tasks.ruler.common_utils import get_tokenizer, resolve_tokenizer_name\n"
        "def load(**given):\n"
        "    tokens = get_tokenizer(resolve_tokenizer_name(given))('the tone of it').input_ids\n"
        f"    return {{'test': datasets.Dataset.from_list([{ROWS[0]} for _ in tokens])}}\n"
    )
    with Path("tasks/likely.yaml").open("a") as task:
        task.write("custom_dataset: !function sized.load\n")
    built = build(f"model={folder}", *SHAPES, "until=evaluate", "evaluate.tasks=tasks/likely.yaml")
    with pipeline.load_program(built.step("compile").path) as program:
        assert built.evaluation["tasks"][0]["samples"] == len(program.codec.encode("the tone of it"))


def test_what_a_tasks_functions_import_counts_too(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("marks").mkdir()
    Path("tasks/scoring.py").write_text("import json, numpy\nfrom marks.rules import MOST\n")
    Path("marks/rules.py").write_text("from . import limits\n")
    for name in ("limits", "unused"):
        Path(f"marks/{name}.py").write_text("from marks import rules\n")
    modules = [str(path) for path in files_of(Suite(("tasks/write.yaml",))) if path.suffix == ".py"]
    assert modules == ["marks/limits.py", "marks/rules.py", "tasks/scoring.py"]


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "Cannot read the task file"), ("a: [", "is not valid YAML"), ("task: bad", "cannot load")],
)
def test_a_bad_task_file_is_refused(cli, checkpoint, text, message):
    if text:
        Path("bad.yaml").write_text(text)
    ran = cli(
        "evaluate", f"model={checkpoint('llama')}", *SHAPES, "until=evaluate", "evaluate.tasks=bad.yaml"
    )
    assert (ran.status, message in ran.stderr) == (2, True)
