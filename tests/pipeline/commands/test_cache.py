import os
import time
from contextlib import closing

import pytest

from pipeline.engine.cache.store import Store
from stages.progress import Progress
from tests.pipeline.toy import STAGES, artifacts, having, manifests

DAY = 86400


@pytest.fixture
def old_and_new(toy):
    """Two programs of one export: one last used ten days ago, and one just now."""
    old, then = toy.build("ctx_len=512"), time.time() - 10 * DAY
    for use in (toy.cache / "_state/used").iterdir():
        os.utime(use, (then, then))
    return old, toy.build("ctx_len=1024")


def test_ls_is_a_tree_with_model_shapes_size_and_last_use(toy, toy_cli, old_and_new):
    old, _ = old_and_new
    lines = toy_cli("cache", "ls").stdout.splitlines()
    wrapper, program = (
        next(line for line in lines if old.step(s).digest in line) for s in ("export", "compile")
    )
    assert wrapper.startswith("  ToyDecoderWrapper-")
    assert all(word in wrapper for word in ("7.1 kB", "just now", str(toy.checkpoint)))
    assert program.startswith("    qpc-")
    assert all(word in program for word in ("10 d ago", "cpu, fp32", "ctx_len 512"))
    assert len(toy_cli("cache", "ls", "--json").json["entries"]) == 10


def test_show_takes_a_key_a_folder_name_or_a_printed_path(toy, toy_cli):
    build = toy.build("ctx_len=512")
    step = build.step("compile")
    for name in (step.key[:8], step.digest[:8], step.path.name, build.programs["lang_qpc_path"]):
        shown = toy_cli("cache", "show", name, "--json").json
        assert (shown["key"], shown["recipe"]["options"]["shapes"]["ctx_len"]) == (step.key, 512)
    assert "ctx_len: 512" in toy_cli("cache", "show", step.key).stdout
    assert toy_cli("cache", "show", "nothing").status == 2


def test_verify_finds_rot_that_left_no_stamp_and_the_next_build_mends_it(toy, toy_cli):
    weights = toy.build().step("export").path / "model.onnx.data"
    assert toy_cli("cache", "verify").status == 0
    with closing(Store(toy.cache, Progress())) as store:
        digest = store.index.known_digest(weights)
        weights.write_bytes(bytes(weights.stat().st_size))
        store.index.remember_digest(weights.stat(), digest)
    assert having("cached", toy.build()) == STAGES
    ran = toy_cli("cache", "verify")
    assert (ran.status, "model.onnx.data has changed" in ran.stdout) == (1, True)
    assert having("built", toy.build()) == {"export"}


@pytest.mark.parametrize("by", ["age", "size"])
def test_gc_removes_the_least_recently_used_and_a_dry_run_nothing(toy, toy_cli, old_and_new, by):
    old, new = old_and_new
    limit = "--max-age=7d" if by == "age" else f"--max-size={sum(step.size for step in new.stages)}"
    before = artifacts(toy.cache)
    planned = toy_cli("cache", "gc", limit, "--dry-run", "--json").json["removed"]
    assert artifacts(toy.cache) == before
    assert toy_cli("cache", "gc", limit, "--json").json["removed"] == planned
    assert [entry["stage"] for entry in planned] == ["validate", "compile", "compile_prepare"]
    assert planned[1]["key"] == old.step("compile").key
    assert not old.step("compile").path.exists()
    assert having("cached", toy.build("ctx_len=1024")) == STAGES


def test_gc_keeps_what_a_kept_program_needs(toy, toy_cli, old_and_new):
    _, new = old_and_new
    with (
        closing(Store(toy.cache, Progress())) as store,
        store.lock(new.step("compile").digest, "use") as lock,
    ):
        assert lock.try_acquire(shared=True)
        toy_cli("cache", "gc", "--max-size=0")
    kept = {path for path in manifests(toy.cache) if not path.name.startswith("prepared-")}
    assert kept == {new.step(stage).path for stage in ("load", "export", "compile")}
    assert len(manifests(toy.cache)) == 4


def test_gc_removes_nothing_that_we_did_not_write(toy, toy_cli):
    build = toy.build()
    lookalike = toy.cache / "Mine" / f"backup-{'0' * 16}"
    lookalike.mkdir(parents=True)
    theirs = [
        toy.cache / "notes.txt",
        build.programs["lang_qpc_path"] / "mine.txt",
        lookalike / "manifest.json",
    ]
    for path in theirs:
        path.write_text("mine")
    assert toy_cli("cache", "gc", "--max-size=0").status == 0
    assert {toy.cache / name for name in artifacts(toy.cache)} == set(theirs)
    assert having("built", toy.build()) == STAGES


def test_gc_of_a_folder_that_is_no_cache_changes_nothing(cli, tmp_path):
    for name in ("_state/logs/train.log", "_state/locks/mine", "_state/miniatures/ship/hull.stl"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("mine")
    assert cli("cache", "gc", "--max-size=0", f"cache.dir={tmp_path}").status == 0
    assert sum(path.is_file() and path.read_bytes() == b"mine" for path in tmp_path.rglob("*")) == 3


def test_gc_removes_the_graph_that_a_killed_compile_left_beside_the_weights(toy, toy_cli):
    lent = toy.build().onnx_path.with_name(".compiling-1234.partial.onnx")
    lent.touch()
    assert toy_cli("cache", "gc", "--json").json["debris"] == [str(lent)]
    assert (lent.exists(), having("cached", toy.build())) == (False, STAGES)
