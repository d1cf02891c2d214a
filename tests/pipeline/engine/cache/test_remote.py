"""The remote cache, as a folder and on a real S3 server."""

import itertools
import json
import os
import shutil
import signal
import socket
import uuid

import fsspec
import pytest

from pipeline.engine.cache.remote_files import STEP, UPLOAD_BLOCK
from pipeline.engine.cache.transfers import Transfers
from tests.pipeline.servers import HOST, package, s3_environment, seaweedfs
from tests.pipeline.toy import STAGES, artifacts, having


class Shared:
    def __init__(self, toy, url):
        self.toy, self.override = toy, f"cache.remote={url}"
        self.files, root = fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)
        self.root = f"{root}/v2"

    def machine(self, name):
        return self.override, f"cache.dir={self.toy.folder / name}"

    def manifest(self, step):
        return f"{self.root}/recipes/{step.key}.json"

    def blob(self, step, name):
        digest = json.loads((step.path / "manifest.json").read_text())["files"][name]["sha256"]
        return f"{self.root}/blobs/{digest}"

    def assert_same(self, *names):
        first, *others = (artifacts(self.toy.folder / name) for name in names)
        assert first
        assert all(other == first for other in others)


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("s3")) as started:
        yield started


@pytest.fixture
def s3(toy, s3_server, monkeypatch):
    for name, value in s3_server[1].items():
        monkeypatch.setenv(name, value)
    return Shared(toy, f"s3://cache/{uuid.uuid4().hex}")


@pytest.fixture
def folder(toy):
    return Shared(toy, str(toy.folder / "remote"))


@pytest.fixture(params=["folder", "s3"])
def remote(request):
    return request.getfixturevalue(request.param)


def test_a_second_machine_fetches_every_stage(toy, remote):
    toy.weights.write_bytes(os.urandom(UPLOAD_BLOCK * 2 + 1))
    toy.build(*remote.machine("a"))
    assert having("fetched", toy.build(*remote.machine("b"))) == STAGES
    assert having("cached", toy.build(*remote.machine("b"))) == STAGES
    assert len(toy.runs()) == len(STAGES)
    remote.assert_same("a", "b")


def test_a_flipped_byte_is_never_used_and_the_next_push_mends_it(toy, toy_cli, remote):
    blob = remote.blob(toy.build(*remote.machine("a")).step("export"), "model.onnx.data")
    remote.files.pipe(blob, b"W" + remote.files.cat(blob)[1:])
    ran = toy_cli(*remote.machine("b"))
    assert "model.onnx.data does not match its digest" in ran.stderr
    assert (ran.status, toy.runs()[len(STAGES) :]) == (0, ["export"])
    assert having("fetched", toy.build(*remote.machine("c"))) == STAGES
    remote.assert_same("a", "b", "c")


def test_an_upload_cut_half_way_leaves_no_entry_and_no_half_blob(toy, toy_cli, remote, monkeypatch):
    toy.weights.write_bytes(os.urandom(UPLOAD_BLOCK * 2))
    advance, steps = Transfers.advance, itertools.count()

    def cut(self, amount):
        if amount == STEP and next(steps) * STEP > UPLOAD_BLOCK * 1.5:
            raise ConnectionResetError("the line went dead")
        advance(self, amount)

    with monkeypatch.context() as patch:
        patch.setattr(Transfers, "advance", cut)
        ran = toy_cli(*remote.machine("a"))
    assert (ran.status, "cannot be written (the line went dead)" in ran.stderr) == (0, True)
    export = toy.build(f"cache.dir={toy.folder / 'a'}").step("export")
    assert not remote.files.exists(remote.manifest(export))
    assert not remote.files.exists(remote.blob(export, "model.onnx.data"))
    assert not remote.files.glob(f"{remote.root}/**/*.partial")
    assert "export" in having("built", toy.build(*remote.machine("b")))
    assert having("fetched", toy.build(*remote.machine("c"))) == STAGES
    remote.assert_same("a", "b", "c")


def test_two_writers_at_once_leave_whole_entries(toy, remote):
    toy.order(**{stage: {"company": 2} for stage in STAGES})
    writers = [toy.start(*remote.machine(name)) for name in "ab"]
    for writer in writers:
        assert "Warning" not in writer.communicate()[1]
        assert writer.returncode == 0
    assert having("fetched", toy.build(*remote.machine("c"))) == STAGES
    remote.assert_same("a", "b", "c")


@pytest.mark.parametrize("name", ["../../../outside", "{folder}/outside"])
def test_a_manifest_with_a_path_outside_its_entry_is_refused(toy, toy_cli, remote, name):
    path = remote.manifest(toy.build(*remote.machine("a")).step("export"))
    record = json.loads(remote.files.cat(path))
    files = record["manifest"]["files"]
    files[name.format(folder=toy.folder)] = files["model.onnx"]
    remote.files.pipe(path, json.dumps(record).encode())
    assert "which is outside the entry" in toy_cli(*remote.machine("b")).stderr
    assert not list(toy.folder.rglob("outside"))
    remote.assert_same("a", "b")


def test_a_manifest_under_another_key_is_refused(toy, toy_cli, folder):
    short, long = (toy.build(*folder.machine("a"), f"ctx_len={n}").step("validate") for n in (512, 4096))
    folder.files.copy(folder.manifest(short), folder.manifest(long))
    assert "belongs to another entry" in toy_cli(*folder.machine("b")).stderr
    assert toy.runs()[2 + len(STAGES) :] == ["validate"]


def test_a_server_that_stops_answering_gives_one_warning_and_a_local_build(toy, toy_cli, s3, s3_server):
    toy.build(*s3.machine("a"), "until=transform")
    s3_server[0].send_signal(signal.SIGSTOP)
    try:
        ran = toy_cli(*s3.machine("b"), "cache.timeout_s=1")
    finally:
        s3_server[0].send_signal(signal.SIGCONT)
    assert (ran.status, ran.stderr.count("Warning")) == (0, 1)
    assert "no answer for 1 s" in ran.stderr


@pytest.mark.parametrize("url", ["s3://cache/x", "s3://me:not-a-real-secret@cache/x"])
def test_a_server_that_is_down_gives_a_warning_and_shows_no_secret(toy, toy_cli, monkeypatch, url):
    package("s3fs")
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        for name, value in s3_environment(closed.getsockname()[1]).items():
            monkeypatch.setenv(name, value)
        ran = toy_cli(f"cache.remote={url}", "cache.timeout_s=1", "--json")
    assert (ran.status, "cannot be read" in ran.stderr) == (0, True)
    stored = b"".join(path.read_bytes() for path in toy.cache.rglob("*") if path.is_file())
    assert b"not-a-real-secret" not in stored + (ran.stdout + ran.stderr).encode()


def test_a_read_only_remote_is_not_written_and_a_hit_is_pushed_later(toy, folder):
    toy.build(*folder.machine("a"), "cache.push=false")
    assert not folder.files.exists(folder.root)
    toy.build(*folder.machine("a"))
    assert having("fetched", toy.build(*folder.machine("b"), "cache.push=false")) == STAGES


def test_equal_files_go_up_once(toy, folder):
    builds = toy.sweep(*folder.machine("a"), "hw=cpu,ai100").builds
    (blob,) = {folder.blob(build.step("export"), "model.onnx.data") for build in builds}
    written = folder.files.info(blob)["ino"]
    toy.build(*folder.machine("a"), "precision=int8")
    assert folder.files.info(blob)["ino"] == written


def test_a_compiled_qpc_is_fetched_without_its_wrapper(toy, folder):
    card = "hw=ai100", "hw.sdk_version=1.20"
    toy.build(*folder.machine("a"), *card)
    for status in ("fetched", "cached"):
        build = toy.build(*folder.machine("b"), *card)
        assert (having(status, build), having("skipped", build)) == (STAGES - {"export"}, {"export"})
    assert (build.programs["lang_qpc_path"] / "programqpc.bin").is_file()
    assert not list((toy.folder / "b").rglob("model.onnx.data"))
    assert "export" in having("fetched", toy.build(*folder.machine("b"), *card, "ctx_len=512"))
    assert having("cached", toy.build(*folder.machine("b"), *card)) == STAGES


def test_the_wrapper_is_fetched_after_all_if_the_qpc_proves_damaged(toy, folder):
    card = "hw=ai100", "hw.sdk_version=1.20"
    folder.files.rm(folder.blob(toy.build(*folder.machine("a"), *card).step("compile"), "qpc/programqpc.bin"))
    shutil.rmtree(toy.folder / "a")
    build = toy.build(*folder.machine("a"), *card)
    assert (having("built", build), having("fetched", build)) == ({"compile"}, STAGES - {"compile"})
