"""`executor=ray` on a real cluster of two nodes, each with a cache of its own."""

import json
import os
from collections import Counter

import pytest

import pipeline
from pipeline.engine import code
from pipeline.engine.execution import cluster
from tests.pipeline.servers import ray_cluster
from tests.pipeline.toy import STAGES, Toy, artifacts, having

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """One for the module, since the nodes are told where its script is when they start."""
    world = Toy(tmp_path_factory.mktemp("ray"))
    script = {"TOY_SCRIPT": str(world.script)}
    with ray_cluster(world.folder, script) as environment, pytest.MonkeyPatch.context() as patch:
        for name, value in (environment | script).items():
            patch.setenv(name, value)
        yield world


@pytest.fixture
def on_ray(toy, tmp_path):
    toy.order()
    (toy.folder / "journal").unlink(missing_ok=True)
    toy.weights.write_text(tmp_path.name)
    return "executor=ray", f"cache.remote={tmp_path / 'remote'}", f"cache.dir={tmp_path / 'driver'}"


def test_a_sweep_shares_its_work_survives_a_lost_worker_and_gives_local_bytes(toy, on_ray, tmp_path):
    toy.order(compile={"when": "ctx_len=1024", "die_once": tmp_path / "died"})
    sweep = "ctx_len=512,1024,2048,4096", "hw=cpu,ai100"
    result = toy.sweep(*on_ray, *sweep)
    result.raise_for_failure()
    assert having("built", result.builds[0]) == STAGES
    assert (tmp_path / "died").exists()
    finished = Counter(stage for event, stage, *_ in toy.journal() if event == "end")
    assert finished == {"load": 1, "transform": 1, "export": 2, "reference": 2, "compile": 8, "validate": 8}
    assert {cache for *_, cache in toy.journal()} <= {str(toy.folder / "head"), str(toy.folder / "sdk")}
    assert toy.sweep(*sweep, f"cache.dir={tmp_path / 'local'}").ok
    assert artifacts(tmp_path / "driver") == artifacts(tmp_path / "local")


def test_what_touches_a_users_text_runs_on_the_driver_unless_they_ask(toy, on_ray, tmp_path):
    def run(text, *overrides):
        """Return the stages that ran on Ray's nodes, and whether the remote has the text."""
        (tmp_path / "text.txt").write_text(text)
        (toy.folder / "journal").unlink(missing_ok=True)
        toy.build(*on_ray, "precision=int4", f"quantize.calibration={tmp_path / 'text.txt'}", *overrides)
        on_nodes = {stage for _, stage, pid, _ in toy.journal() if pid != os.getpid()}
        return on_nodes, any(text.encode() in data for data in artifacts(tmp_path / "remote").values())

    on_nodes, is_pushed = run("Our first secret")
    assert (on_nodes | {"transform"}, is_pushed) == (STAGES, False)  # A node may have that from another test.
    on_nodes, is_pushed = run("Our second secret", "cache.push_private=true")
    assert ({"survey", "calibrate"} <= on_nodes, is_pushed) == (True, True)


def test_a_compile_for_the_card_goes_to_the_node_with_the_sdk(toy, on_ray):
    assert toy.sweep(*on_ray, "hw=ai100", "hw.sdk_version=1.20", "ctx_len=512,1024,2048").ok
    assert {cache for _, stage, _, cache in toy.journal() if stage == "vendor"} == {str(toy.folder / "sdk")}


def test_a_stage_that_fails_on_a_worker_fails_only_its_build(toy, on_ray):
    toy.order(compile={"when": "ctx_len=512", "fail": "stage"})
    failed, other = toy.sweep(*on_ray, "ctx_len=512,1024").builds
    assert (failed.error.splitlines()[0], other.ok) == ("compile was told to fail", True)
    assert having("skipped", failed) == {"validate"}


def test_a_node_with_other_tools_writes_nothing(toy, on_ray, monkeypatch):
    version = code.tool_version
    monkeypatch.setattr(code, "tool_version", lambda name: "9.9" if name == "torch" else version(name))
    (build,) = toy.sweep(*on_ray).builds
    assert "torch 9.9 -> " in build.error
    assert toy.runs() == []


def test_without_its_remote_the_build_runs_here(toy, on_ray, tmp_path):
    (tmp_path / "remote").write_text("a file, not a folder")
    assert having("built", toy.build(*on_ray)) == STAGES


def test_a_task_uses_as_many_threads_as_it_reserved(toy, on_ray):
    toy.order(load={"count_threads": toy.folder / "threads"})
    toy.build(*on_ray, "until=load")
    assert json.loads((toy.folder / "threads").read_text()) == {"reserved": 1, "ours": 1, "OpenMP": "1"}


def test_a_task_that_is_killed_for_memory_fails_with_that_cause(toy, on_ray, monkeypatch):
    """Ray's memory monitor acts when a whole machine is full, so its verdict is played here."""
    import ray

    def killed(task):
        raise ray.exceptions.OutOfMemoryError("The node ran low on memory.")

    asked, remote = [], ray.remote_function.RemoteFunction.options
    monkeypatch.setattr(
        ray.remote_function.RemoteFunction, "options", lambda self, **o: asked.append(o) or remote(self, **o)
    )
    monkeypatch.setattr(ray, "get", killed)
    (build,) = toy.sweep(*on_ray).builds
    assert "its node ran out of memory" in build.error
    assert [options["max_retries"] for options in asked] == [0]


def test_a_resource_that_never_comes_fails_with_its_name(toy, on_ray, monkeypatch):
    monkeypatch.setattr(cluster, "SHARE", 2)  # This is more than the one node declares.
    monkeypatch.setattr(cluster, "PATIENCE_S", 0)
    (build,) = toy.sweep(*on_ray, "hw=ai100", "hw.sdk_version=1.20", "until=compile").builds
    assert "needs a Ray node that has a CPU and declares ai100_sdk" in build.error


def test_no_cluster_is_started_for_the_address_local(toy, on_ray, monkeypatch):
    import ray

    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("a cluster would have been started"))
    with pytest.raises(pipeline.InputError, match="RAY_ADDRESS=local would start a cluster"):
        toy.build(*on_ray)
