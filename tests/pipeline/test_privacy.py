"""What holds a user's text or its tokens stays off the remote, unless they ask."""

import json

import pytest
import yaml

import pipeline
from tests.pipeline.toy import STAGES, artifacts, having

SECRET = "Our client is Rumpelstiltskin. "
QUOTE = """
from pathlib import Path
from pipeline.graph.tasks import Task

def with_file(request): return [Task(None, files={"text": Path("text.txt")})]
def without(request): return [Task(None)]
def run(out, options, progress, **inputs): (out / "quote").write_text(Path("text.txt").read_text())
"""


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(SECRET * 4)


def pushed_stages(remote):
    return {json.loads(path.read_text())["recipe"]["stage"] for path in remote.glob("*/recipes/*.json")}


def holds_the_text(remote):
    return any(b"Rumpelstiltskin" in data for data in artifacts(remote).values())


def test_an_evaluation_is_pushed_only_on_request(build, tmp_path):
    given = ("model=llama", "seq=short", "until=evaluate", "evaluate.data=text.txt", "cache.remote=remote")
    build(*given)
    program = {"load", "transform", "export", "compile_prepare", "compile"}
    assert (pushed_stages(tmp_path / "remote"), holds_the_text(tmp_path / "remote")) == (program, False)
    build(*given, "cache.push_private=true")
    assert holds_the_text(tmp_path / "remote")
    assert build(*given, "cache.dir=other").step("evaluate").status == "fetched"


@pytest.mark.parametrize(("calibration", "is_shared"), [("text.txt", False), ("self", True)])
def test_calibrated_weights_are_shared_and_the_survey_of_a_file_is_not(toy, calibration, is_shared):
    toy.build("precision=int4", f"quantize.calibration={calibration}", "cache.remote=remote")
    stages = pushed_stages(toy.folder / "remote")
    assert (stages >= {*STAGES, "calibrate"}, "calibrate_survey" in stages) == (True, is_shared)
    assert not holds_the_text(toy.folder / "remote")


def test_a_locked_build_fetches_calibrated_weights_without_their_survey(toy, toy_cli):
    toy.order(survey={"unsteady": True})
    assert (
        toy_cli("lock", "precision=int4", "quantize.calibration=text.txt", "cache.remote=remote").status == 0
    )
    lock = toy.folder / "pipeline.lock"
    assert "Rumpelstiltskin" not in lock.read_text()
    assert having("fetched", toy.build("cache.remote=remote", "cache.dir=b", locked=lock)) == {
        *STAGES,
        "calibrate",
    }
    assert toy.build("cache.dir=b", locked=lock, check=True).ok
    assert toy.runs().count("survey") == 1
    with pytest.raises(pipeline.StageError, match=r"calibrate .* other bytes in findings\.json"):
        toy.build("cache.dir=alone", locked=lock)


@pytest.mark.parametrize(
    ("fields", "is_shared"),
    [
        ({"tasks": "quoting:with_file"}, False),
        ({"tasks": "quoting:without", "private": True}, False),
        ({"tasks": "quoting:with_file", "private": False}, True),
        ({"tasks": "quoting:without"}, True),
    ],
)
def test_a_users_stage_and_those_that_read_it(toy, monkeypatch, fields, is_shared):
    (toy.folder / "quoting.py").write_text(QUOTE)
    monkeypatch.syspath_prepend(toy.folder)
    reader = {"tasks": "quoting:without", "inputs": {"quote": {"stage": "quote"}}}
    for name, declared in {"quote": fields, "requote": reader}.items():
        (toy.conf / f"stages/{name}.yaml").write_text(yaml.safe_dump({"run": "quoting:run", **declared}))
    toy.build("until=requote", "cache.remote=remote")
    assert pushed_stages(toy.folder / "remote") == ({"load", "quote", "requote"} if is_shared else {"load"})
    assert holds_the_text(toy.folder / "remote") == is_shared
