import json
from functools import partial

import pytest

from pipeline.engine import code
from tests.pipeline.toy import STAGES, having, write_adapter, write_snapshot


@pytest.fixture
def locked(toy, toy_cli, cli, monkeypatch):
    """Locks a build, and returns a function that runs --locked on a second cache."""
    monkeypatch.chdir(toy.folder)
    assert (
        toy_cli("lock", "ctx_len=512", "cache.remote=memory://user:secret@bucket", "cache.push=false").status
        == 0
    )
    return lambda *arguments: cli("--locked", f"cache.dir={toy.folder / 'second'}", *arguments)


def test_locked_builds_the_same_on_a_second_cache(toy, locked):
    ran = locked("--json")
    text = (toy.folder / "pipeline.lock").read_text()
    assert ran.status == 0
    built = {step["key"] for step in ran.json["builds"][0]["stages"] if step["status"] == "built"}
    assert len(built) == len(STAGES)
    assert built <= {artifact["key"] for artifact in json.loads(text)["artifacts"]}
    assert "secret" not in text
    assert str(toy.cache) not in text


def test_a_plan_takes_the_locked_build_and_names_what_differs(toy, locked, cli):
    words = ("plan", "--locked", f"cache.dir={toy.cache}", "--json")
    assert {step["status"] for step in cli(*words).json["builds"][0]["stages"]} == {"hit"}
    ran = cli(*words, "ctx_len=1024")
    assert ran.status == 2 and "does not match pipeline.lock: ctx_len 512 -> 1024" in ran.stderr


def test_a_changed_weight_is_named(toy, locked):
    toy.weights.write_bytes(b"tuned")
    ran = locked()
    assert (ran.status, len(toy.runs())) == (2, len(STAGES))
    assert "load does not match pipeline.lock: 1 weight file changed (model.safetensors)" in ran.stderr


def test_a_changed_option_is_named_before_the_long_work(toy, locked):
    assert "compile lang does not match pipeline.lock: ctx_len 512 -> 1024" in locked("ctx_len=1024").stderr
    assert toy.runs()[len(STAGES) :] == ["load"]


def test_a_changed_tool_is_named(locked, monkeypatch):
    version = code.tool_version
    monkeypatch.setattr(code, "tool_version", lambda name: "9.9" if name == "onnx" else version(name))
    assert f"onnx {version('onnx')} -> 9.9" in locked().stderr


def test_other_output_bytes_are_named_also_on_a_hit(toy, locked):
    toy.order(export={"unsteady": True})
    for ran in (locked(), locked()):
        assert ran.status == 1
        assert "export lang has the key in pipeline.lock, but other bytes in model.onnx." in ran.stderr
    toy.order()
    assert locked("--force=export").status == 0


def test_a_branch_stays_at_its_locked_commit(toy, toy_cli, hub):
    path = toy.folder / "sweep.lock"
    write_snapshot(hub, "a" * 40, b"old")
    assert toy_cli("lock", "model=Owner/Toy", "-m", "ctx_len=512,1024", "--lock-file", path).status == 0
    write_snapshot(hub, "b" * 40, b"new")
    builds = toy.sweep("model=Owner/Toy", locked=path).builds
    assert [having("cached", build) for build in builds] == [STAGES, STAGES]
    assert "export" in having("built", toy.build("model=Owner/Toy"))


def test_an_adapter_and_the_base_that_it_names_stay_at_their_locked_commits(toy, toy_cli, hub):
    path, write = toy.folder / "adapter.lock", partial(write_adapter, base_model_name_or_path="Owner/Toy")
    write_snapshot(hub, "a" * 40, b"old")
    write_snapshot(hub, "c" * 40, b"old", "Lora", write)
    assert toy_cli("lock", "model=Owner/Lora", "--lock-file", path).status == 0
    write_snapshot(hub, "b" * 40, b"new")
    write_snapshot(hub, "d" * 40, b"new", "Lora", write)
    build = toy.build("model=Owner/Lora", locked=path)
    assert having("cached", build) == STAGES
    base, adapter = build.provenance["checkpoint"], build.provenance["adapter"]
    assert [(part["id"], part["commit"]) for part in (base, adapter)] == [
        ("Owner/Toy", "a" * 40),
        ("Owner/Lora", "c" * 40),
    ]
    assert adapter["digests"].keys() == {"adapter_config.json", "adapter_model.safetensors"}


def test_a_local_adapter_is_locked_by_its_content(toy, toy_cli):
    path, adapter = toy.folder / "adapter.lock", write_adapter(toy.folder / "lora")
    assert toy_cli("lock", f"model.adapter={adapter}", "--lock-file", path).status == 0
    write_adapter(adapter, b"trained further")
    ran = toy_cli("--locked", "--lock-file", path)
    assert "1 weight file changed (adapter_model.safetensors)" in " ".join(ran.stderr.split())


def test_a_failed_build_leaves_the_lock_file_as_it_was(toy, toy_cli, locked):
    before = (toy.folder / "pipeline.lock").read_bytes()
    toy.order(validate={"invalid": True})
    assert toy_cli("lock").status == 1
    assert (toy.folder / "pipeline.lock").read_bytes() == before


def test_what_calibration_wrote_is_pinned_and_keys_the_export(toy, toy_cli, cli, monkeypatch):
    monkeypatch.chdir(toy.folder)
    toy.order(calibrate={"unsteady": True})
    calibrated = "precision=int4", "quantize.calibration=self"
    assert toy_cli("lock", *calibrated).status == cli("--locked", f"cache.dir={toy.cache}").status == 0
    assert "export" in having("built", toy.build(*calibrated, force="calibrate"))
    ran = cli("--locked", f"cache.dir={toy.folder / 'second'}")
    assert "calibrate has the key in pipeline.lock, but other bytes in overrides.json" in ran.stderr
