"""A score is a hit only for the revision of the data that gave it. The Hub is a stand-in on loopback."""

import json
from pathlib import Path

import pytest
import yaml

import pipeline
from stages.evaluate.options import Suite
from tests.support.hub import NAME, configure, serving

pytest.importorskip("lm_eval", reason="the eval extra is not installed")

import datasets

from stages.evaluate import harness

TASK = {
    "task": "quiz",
    "dataset_path": NAME,
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "question",
    "doc_to_choice": ["yes", "no"],
    "doc_to_target": 0,
    "metric_list": [{"metric": "acc"}],
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("served").mkdir()
    Path("served/README.md").write_text("A quiz.")
    Path("quiz.yaml").write_text(yaml.safe_dump(TASK))
    with serving(tmp_path / "served", tmp_path / "hub", monkeypatch) as server:
        for name, value in {
            "HF_ENDPOINT": server.url,
            "HUB_DATASETS_URL": server.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
            "HF_DATASETS_CACHE": tmp_path / "datasets",
            "HF_HUB_OFFLINE": False,
            "USE_PARQUET_EXPORT": False,  # It would ask another host.
        }.items():
            monkeypatch.setattr(datasets.config, name, value)
        yield server


def publish(hub, samples):
    hub.commit = str(samples) * 40
    Path("served/test.jsonl").write_text("\n".join(json.dumps({"question": f"{n}?"}) for n in range(samples)))


def go_offline(monkeypatch):
    configure(monkeypatch, HF_HUB_OFFLINE=True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.fixture
def evaluate(build, journal, hub):
    def run(*overrides):
        """Return whether the tasks ran, and on how many samples."""
        journal.labels.clear()
        given = ("model=llama", "seq=short", "until=evaluate", "evaluate.tasks=quiz.yaml", "cache.dir=cache")
        built = build(*given, *overrides, progress=journal)
        run.reasons = [step.reason for step in built.stages if step.status == "built"]
        return bool(journal.count("Scoring tokens")), built.evaluation["tasks"][0]["samples"]

    return run


def test_new_data_on_the_hub_is_scored_again(hub, evaluate, journal):
    publish(hub, 2)
    assert evaluate() == (True, 2)
    hub.requests.clear()
    assert (evaluate(), journal.labels, len(hub.requests)) == ((False, 2), [], 1)
    publish(hub, 3)
    assert evaluate() == (True, 3)
    assert any(f"{NAME}@main {'2' * 40} -> {'3' * 40}" in reason for reason in evaluate.reasons)


def test_offline_the_last_known_commit_holds_and_no_other_is_stored_under_it(
    hub, evaluate, journal, cli, monkeypatch
):
    publish(hub, 2)
    evaluate()
    with monkeypatch.context() as patch:
        go_offline(patch)
        assert (evaluate(), evaluate("evaluate.limit=1")) == ((False, 2), (True, 1))
        assert "its last known commit is used: 222222222222" in journal.notes[-1]
    publish(hub, 3)
    assert cli("plan", "model=llama", "evaluate.tasks=quiz.yaml", "cache.dir=cache").status == 0
    go_offline(monkeypatch)
    with pytest.raises(pipeline.StageError, match="is not of the commit 333333333333"):
        evaluate()


def test_data_that_has_no_revision_counts_by_its_samples(hub, evaluate):
    Path("making.py").write_text(
        "import datasets, json, pathlib\n"
        "def load(**_):\n"
        "    lines = pathlib.Path('served/test.jsonl').read_text().splitlines()\n"
        "    return {'test': datasets.Dataset.from_list([json.loads(line) for line in lines])}\n"
    )
    Path("quiz.yaml").write_text(yaml.safe_dump(TASK) + "custom_dataset: !function making.load\n")
    publish(hub, 2)
    assert [evaluate(), evaluate()] == [(True, 2), (False, 2)]
    publish(hub, 3)
    assert evaluate() == (True, 3)


def test_the_data_of_groups_and_tags_is_found(tmp_path, monkeypatch):
    own = harness.TaskManager
    monkeypatch.setattr(harness, "TaskManager", lambda include_path, **_: own(None, include_path, False))
    pinned = {"task": "a", "dataset_kwargs": {"revision": "v2"}}
    for name, config in {
        "a": {"task": "a", "dataset_path": "Owner/A"},
        "b": {"task": "b", "include": "a.yaml", "dataset_path": "Owner/B", "tag": "letters"},
        "inner": {"group": "inner", "task": ["letters", {"task": "inline", "dataset_path": "Owner/C"}]},
        "outer": {"group": "outer", "task": ["inner", pinned]},
        "far": {"task": "far", "dataset_path": "json", "dataset_kwargs": {"data_files": "s3://a/b.json"}},
    }.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(config))
    found = harness.hub_references(Suite(("outer",), str(tmp_path)), ())
    assert found == ["Owner/A@v2", "Owner/B@main", "Owner/C@main"]
    assert harness.hub_references(Suite(("a", "far"), str(tmp_path)), ()) is None
