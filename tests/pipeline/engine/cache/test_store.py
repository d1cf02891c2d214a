"""Damage, and caches that are moved, read-only or from the future."""

import errno
import json
import os
import pickle
import shutil
import sqlite3
import time
from pathlib import Path

import pytest

import pipeline
from pipeline.engine.cache import index
from tests.pipeline.toy import STAGES, artifacts, having


def flip_a_byte(path):
    """And put its time back, as `cp -p` and `rsync -t` do."""
    before = path.stat()
    path.write_bytes(b"?" + path.read_bytes()[1:])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_by_a_link(path):
    path.symlink_to(path.rename(path.parents[3] / "moved"))


def replace_by_a_folder(path):
    path.unlink()
    path.mkdir()


@pytest.mark.parametrize(
    ("name", "damage", "problem"),
    [
        ("model.onnx.data", Path.unlink, "model.onnx.data is missing"),
        ("model.onnx.data", lambda path: os.truncate(path, 5), "model.onnx.data has 5 bytes, not 7000"),
        ("model.onnx.data", flip_a_byte, "model.onnx.data has changed"),
        ("model.onnx.data", replace_by_a_link, "model.onnx.data is not a plain file"),
        ("model.onnx.data", replace_by_a_folder, "model.onnx.data is not a plain file"),
        ("manifest.json", lambda path: os.truncate(path, 50), "its manifest cannot be read"),
        ("manifest.json", Path.unlink, "its manifest is missing"),
    ],
)
def test_a_damaged_entry_is_reported_and_rebuilt(toy, toy_cli, name, damage, problem):
    export = toy.build().step("export").path
    clean = artifacts(toy.cache)
    damage(export / name)
    ran = toy_cli()
    assert ran.status == 0
    assert f"{export} is damaged: {problem}" in ran.stderr
    assert toy.runs()[len(STAGES) :] == ["export"]
    assert artifacts(toy.cache) == clean


@pytest.fixture
def hashed(monkeypatch):
    names, hash_file = [], index.hash_file
    monkeypatch.setattr(index, "hash_file", lambda path, *rest: names.append(path) or hash_file(path, *rest))
    return names


def test_a_hit_reads_only_the_files_that_were_touched(toy, hashed):
    weights = toy.build().step("export").path / "model.onnx.data"
    hashed.clear()
    weights.touch()
    assert having("cached", toy.build()) == STAGES
    assert [path for path in hashed if path.is_relative_to(toy.cache)] == [weights]


def test_a_checkpoints_digest_is_remembered_only_once_the_file_has_settled(toy, hashed, monkeypatch):
    now = toy.weights.stat().st_ctime_ns
    for age_s, reads in [(1, 1), (1, 2), (3, 3), (3, 3)]:
        monkeypatch.setattr(time, "time_ns", lambda age_s=age_s: now + age_s * 10**9)
        toy.build("until=load")
        assert hashed.count(toy.weights) == reads


def test_a_moved_cache_hits_and_nothing_names_the_old_place(toy):
    toy.build()
    moved = toy.cache.rename(toy.folder / "moved cache")
    assert having("cached", toy.build(f"cache.dir={moved}")) == STAGES
    assert not toy.cache.exists()
    files = [path for path in moved.rglob("*") if path.is_file()]
    assert not [path for path in files if bytes(toy.cache) in path.read_bytes()]


@pytest.mark.parametrize("contents", [b"not a database" * 500, b"SQLite format 3\0" + bytes(5000)])
def test_a_corrupt_index_is_started_again_with_a_warning(toy, toy_cli, contents):
    toy.build()
    (toy.cache / "_state/index/cache.db").write_bytes(contents)
    ran = toy_cli()
    assert (ran.status, len(toy.runs())) == (0, len(STAGES))
    assert "index is damaged" in ran.stderr
    assert "index" not in toy_cli().stderr


def test_without_its_state_a_cache_still_hits(toy):
    toy.build()
    shutil.rmtree(toy.cache / "_state")
    assert having("cached", toy.build()) == STAGES


def test_a_pickle_in_the_index_is_never_loaded(toy):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(toy.folder / "unpickled"),)

    toy.build()
    database = sqlite3.connect(toy.cache / "_state/index/cache.db")
    with database:
        assert database.execute(
            "UPDATE Cache SET mode = 4, value = ?", [pickle.dumps(MakesAFolder())]
        ).rowcount
    database.close()
    assert having("cached", toy.build()) == STAGES
    assert not (toy.folder / "unpickled").exists()


def test_a_read_only_cache_serves_hits_and_explains_a_miss(toy, monkeypatch):
    """Permissions do not stop root, so the file system's refusals are played here."""
    toy.build()
    shutil.rmtree(toy.cache / "_state/locks")
    before = {path: path.stat().st_mtime_ns for path in toy.cache.rglob("*")}

    def refusing(function, writes=lambda *_: True):
        def call(path, *arguments, **options):
            if str(path).startswith(str(toy.cache)) and writes(*arguments):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return function(path, *arguments, **options)

        return call

    monkeypatch.setenv("XDG_CACHE_HOME", str(toy.folder / "home"))
    monkeypatch.setattr(os, "mkdir", refusing(os.mkdir))
    monkeypatch.setattr(os, "utime", refusing(os.utime))
    monkeypatch.setattr(os, "open", refusing(os.open, lambda flags, *_: flags & (os.O_RDWR | os.O_WRONLY)))
    monkeypatch.setattr(os, "access", lambda path, mode: not str(path).startswith(str(toy.cache)))
    assert having("cached", toy.build()) == STAGES
    with pytest.raises(pipeline.StageError, match=r"Read-only file system.*another cache\.dir"):
        toy.build("ctx_len=512")
    assert {path: path.stat().st_mtime_ns for path in toy.cache.rglob("*")} == before


def test_an_entry_of_a_newer_format_is_left_alone(toy, toy_cli):
    manifest = toy.build().step("export").path / "manifest.json"
    manifest.write_text(json.dumps({"format": 3, "whatever": "comes"}))
    before = artifacts(manifest.parent)
    for arguments in ([], ["--force=export"]):
        ran = toy_cli(*arguments)
        assert ran.status == 1
        assert "is left alone: it has format 3" in ran.stderr
    assert "left alone" in toy_cli("cache", "ls").stdout
    assert toy_cli("cache", "gc", "--max-size=0").status == 0
    assert artifacts(manifest.parent) == before


def test_the_umask_holds_for_all_that_a_second_user_must_write(toy):
    before = os.umask(0o002)
    try:
        toy.build("model=llama")
    finally:
        os.umask(before)
    assert (toy.cache / "_state/index/cache.db").exists()
    ours = [path for path in toy.cache.rglob("*") if "miniatures" not in path.parent.parent.parts]
    assert [path for path in ours if not path.stat().st_mode & 0o020] == []


def test_a_use_is_seen_by_those_who_have_another_index(toy, toy_cli):
    toy.build()
    for path in (*toy.cache.rglob("manifest.json"), *toy.cache.glob("_state/used/*")):
        os.utime(path, (1, 1))
    toy.build()
    shutil.rmtree(toy.cache / "_state/index")
    assert toy_cli("cache", "gc", "--max-age=1d", "--json").json["removed"] == []
