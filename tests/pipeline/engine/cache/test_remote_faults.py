"""Remotes that are strict, slow, mistyped or full. The S3 server here does just what each test needs."""

import errno
import itertools
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from pipeline.engine.cache.transfers import Transfers
from tests.pipeline.servers import HOST, package, s3_environment
from tests.pipeline.toy import STAGES, having

REMOTE = "cache.remote=s3://cache/team"
PIECE = 2**14


class Bucket(BaseHTTPRequestHandler):
    """Serves a user who may get and put objects, but not list them."""

    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(self.server.pause * len(body) / PIECE)
        self.server.objects[self.path] = body
        self.answer(200, b"")

    def do_GET(self):
        body = self.server.objects.get(self.path)
        self.answer(403 if body is None else 200, body or b"")

    do_HEAD = do_GET

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"0"')
        self.end_headers()
        for start in range(0, len(body) if self.command == "GET" else 0, PIECE):
            time.sleep(self.server.pause * bool(start))
            self.wfile.write(body[start : start + PIECE])

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket(monkeypatch):
    package("s3fs")
    with ThreadingHTTPServer((HOST, 0), Bucket) as server:
        server.objects, server.pause, server.block_on_close = {}, 0, False
        for name, value in s3_environment(server.server_port).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_miss_that_is_answered_with_403_is_a_miss(toy, toy_cli, bucket):
    assert "Warning" not in toy_cli(REMOTE, "until=transform").stderr
    ran = toy_cli(REMOTE, "cache.push=false", f"cache.dir={toy.folder / 'b'}", "--json")
    statuses = [step["status"] for step in ran.json["builds"][0]["stages"]]
    assert ("Warning" in ran.stderr, statuses) == (False, ["fetched"] * 2 + ["built"] * 4)


def test_a_slow_download_goes_on_for_longer_than_the_time_limit(toy, bucket):
    toy.weights.write_bytes(os.urandom(40 * PIECE))
    toy.build(REMOTE)
    bucket.pause = 0.1
    assert (
        having("fetched", toy.build(REMOTE, "cache.timeout_s=3", f"cache.dir={toy.folder / 'b'}")) == STAGES
    )


def test_an_upload_that_shows_no_progress_goes_on_while_the_server_answers():
    probes, over = itertools.count(1), threading.Event()
    Transfers(0.2, probe=lambda: next(probes) == 2 and over.set()).run([lambda _: over.wait()])
    never = threading.Event()
    with pytest.raises(TimeoutError):
        Transfers(0.05, probe=never.wait).run([lambda _: never.wait()])
    never.set()


def test_a_mistyped_folder_or_bucket_that_is_only_read_gives_a_warning(toy, toy_cli, bucket):
    for name, remote in enumerate((f"cache.remote={toy.folder / 'remtoe'}", "cache.remote=s3://cahce")):
        ran = toy_cli(remote, "cache.push=false", f"cache.dir={toy.folder / str(name)}")
        assert (ran.status, ran.stderr.count("Check cache.remote")) == (0, 1)


def test_a_full_share_keeps_no_debris_and_old_debris_is_removed(toy, toy_cli, monkeypatch):
    from fsspec.implementations.local import LocalFileOpener

    def write(self, data):
        written = self.f.write(data)
        if written > 5000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return written

    (old := toy.folder / "remote/v2/drafts/killed.partial").parent.mkdir(parents=True)
    old.touch()
    os.utime(old, (0, 0))
    monkeypatch.setattr(LocalFileOpener, "write", write)
    ran = toy_cli(f"cache.remote={toy.folder / 'remote'}")
    assert (ran.status, "cannot be written ([Errno 28]" in ran.stderr) == (0, True)
    assert list(toy.folder.rglob("*.partial")) == []


def test_a_full_disk_during_a_fetch_is_not_blamed_on_the_remote(toy, toy_cli, monkeypatch):
    remote, open_path = f"cache.remote={toy.folder / 'remote'}", Path.open
    toy.build(remote, f"cache.dir={toy.folder / 'a'}")

    def full(path, mode="r", *arguments, **options):
        is_weights = path.name == "model.onnx.data" and "w" in mode
        return open_path(Path("/dev/full") if is_weights else path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", full)
    ran = toy_cli(remote)
    assert (ran.status, "remote cache" in ran.stderr) == (1, False)
    assert f"Cannot write export lang to {toy.cache}: No space left" in ran.stderr
    assert list(toy.folder.rglob("*.partial")) == []
