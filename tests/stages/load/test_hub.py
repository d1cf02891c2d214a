"""Checkpoints from a stand-in for the Hub, served on loopback."""

import hashlib
import json
import pickle
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, snapshot_download

from stages.errors import InputError, StageError
from stages.lib.models.checkpoints import verification
from stages.lib.models.checkpoints.opening import open_checkpoint
from stages.progress import Progress
from tests.checkpoints import Memo, assert_same_tensors, edit_config

NAME, COMMIT, WEIGHTS = "Owner/Name", "a" * 40, "model.safetensors"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, path.rpartition("/")[2], self.headers["Range"]))
        if hub.refusal:
            self.answer(hub.refusal[0], b"{}", {"X-Error-Code": hub.refusal[1]})
        elif "/tree/" in path:
            files = [
                {"type": "file", "path": f["rfilename"], "oid": "0" * 40, "size": 1} for f in hub.listing()
            ]
            self.answer(200, json.dumps(files).encode())
        elif path.startswith("/api/"):
            self.answer(200, json.dumps({"id": NAME, "sha": hub.commit, "siblings": hub.listing()}).encode())
        else:
            self.send_file((hub.folder / path.rpartition("/")[2]).read_bytes())

    do_HEAD = do_GET

    def send_file(self, data):
        headers = {"X-Repo-Commit": self.server.commit, "ETag": f'"{self.server.digest(data)}"'}
        if self.headers["Range"] and not self.server.mirror:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.answer(206, data[first : last + 1], headers)
        else:
            self.answer(200, data[:-1] + b"!" if self.server.damages else data, headers)

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """As a `mirror`, it lists no digests and ignores ranges. If it `masks`, the weights' digest is stars."""

    commit, refusal, mirror, damages, masks = COMMIT, None, False, False, False

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.requests = folder, []

    def digest(self, data):
        masked = self.masks and data == (self.folder / WEIGHTS).read_bytes()
        return "*" * 64 if masked else hashlib.sha256(data).hexdigest()

    def listing(self):
        data = (self.folder / WEIGHTS).read_bytes()
        large = {"lfs": {"sha256": self.digest(data), "size": len(data), "pointerSize": 1}}
        names = [path.name for path in self.folder.iterdir()]
        return [
            {"rfilename": name, **(large if name == WEIGHTS and not self.mirror else {})} for name in names
        ]

    def handle_error(self, *_):
        """A client that has read enough hangs up."""


class Notes(Progress, list):
    note = list.append


@pytest.fixture
def hub(miniature, tmp_path, monkeypatch):
    with Hub(miniature("llama")) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def opened(revision=None, memo=None, progress=None):
    memo = Memo() if memo is None else memo
    return open_checkpoint(NAME, revision, memo, Progress() if progress is None else progress)


@pytest.mark.parametrize("mirror", [False, True])
def test_weights_are_identified_and_indexed_before_they_arrive(mirror, hub, load):
    hub.mirror = mirror
    local, remote = load(hub.folder), load(NAME)
    assert (remote.checkpoint.weights, remote.checkpoint.revision) == (local.checkpoint.weights, COMMIT)
    assert remote.checkpoint.download_bytes() == (hub.folder / WEIGHTS).stat().st_size
    assert ("GET", WEIGHTS, None) not in hub.requests
    assert_same_tensors(remote.parameters(), local.parameters())
    assert remote.checkpoint.download_bytes() == 0


def test_a_pinned_revision_needs_no_request_once_known(hub):
    memo = Memo()
    first = opened(COMMIT, memo)
    hub.requests.clear()
    assert opened(COMMIT, memo) == first
    assert hub.requests == []


def test_a_branch_is_resolved_at_each_run(hub):
    memo = Memo()
    opened(memo=memo)
    hub.commit = "b" * 40
    assert opened(memo=memo).revision == hub.commit


@pytest.mark.parametrize("declared", [True, False])
def test_offline_the_last_answer_is_used_and_said(declared, hub, monkeypatch):
    memo, notes = Memo(), Notes()
    first = opened(memo=memo)
    hub.requests.clear()
    if declared:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    else:
        hub.shutdown()
        hub.server_close()
    assert opened(memo=memo, progress=notes) == first
    assert notes == [f"Offline: using {NAME} at aaaaaaaa, the last known commit of main."]
    assert hub.requests == []


def test_offline_a_model_that_other_tools_downloaded_builds(hub, load, tmp_path, monkeypatch):
    snapshot_download(NAME, endpoint=hub.url, cache_dir=tmp_path / "hub")
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_same_tensors(load(NAME).parameters(), load(hub.folder).parameters())
    assert hub.requests == []


def test_offline_a_model_that_is_not_downloaded_gets_the_remedy(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(InputError, match=r"not downloaded\. Unset HF_HUB_OFFLINE"):
        opened()


def test_an_edit_of_the_downloaded_config_changes_its_digest(hub):
    memo = Memo()
    before = opened(COMMIT, memo)
    edit_config(before.root, rms_norm_eps=0.1)
    assert opened(COMMIT, memo).files["config.json"] != before.files["config.json"]


def test_weights_that_arrive_damaged_are_not_kept(hub):
    checkpoint = opened()
    hub.damages = True
    with pytest.raises(StageError, match="arrived damaged"):
        checkpoint.path(WEIGHTS, Progress())
    hub.damages = False
    assert checkpoint.path(WEIGHTS, Progress()).read_bytes() == (hub.folder / WEIGHTS).read_bytes()


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((404, "RepoNotFound"), "Check the name"),
        ((404, "RevisionNotFound"), r"Check model\.revision"),
        ((403, "GatedRepo"), "is gated"),
    ],
)
def test_the_hub_s_refusals_come_with_a_remedy(refusal, message, hub):
    hub.refusal = refusal
    with pytest.raises(InputError, match=message):
        opened()


def zero_a_stretch(path):
    """Keep the file's size, and return its healthy bytes."""
    healthy = path.read_bytes()
    with path.open("r+b") as file:
        file.seek(len(healthy) // 2)
        file.write(bytes(1 << 16))
    return healthy


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that are hashed to verify them, in order."""
    names, sha256 = [], verification._sha256
    monkeypatch.setattr(verification, "_sha256", lambda path, p: names.append(path.name) or sha256(path, p))
    return names


def test_damaged_weights_are_never_built_under_the_healthy_digest(hub, cli, tmp_path, hashed):
    def run(*more):
        ran = cli(
            f"model={NAME}", f"model.revision={COMMIT}", f"cache.dir={tmp_path / 'cache'}", *more, "--json"
        )
        (build,) = ran.json["builds"]
        return build["error"] or {step["stage"]: step["status"] for step in build["stages"]}

    weights = Path(snapshot_download(NAME, endpoint=hub.url, cache_dir=tmp_path / "hub")) / WEIGHTS
    healthy = zero_a_stretch(weights)
    assert "its SHA-256 differs. Delete it" in run("ctx_len=64")
    assert not list((tmp_path / "cache").glob("*/*Wrapper-*"))

    weights.resolve().unlink()
    hashed.clear()
    assert run("ctx_len=64")["validate"] == "built"
    hub.requests.clear()
    assert set(run("ctx_len=64").values()) == {"cached"}
    assert (hashed, hub.requests) == ([WEIGHTS], [])

    zero_a_stretch(weights)
    assert set(run("ctx_len=64").values()) == {"cached"}
    assert "its SHA-256 differs" in run("ctx_len=64", "--force", "export")

    weights.write_bytes(healthy)
    assert run("ctx_len=64", "--force", "export")["export"] == "built"
    assert run("ctx_len=96")["validate"] == "built"


def test_a_file_is_verified_once_for_all_runs_and_workers_until_it_changes(hub, hashed):
    memo = Memo()
    path = opened(COMMIT, memo).path(WEIGHTS, Progress())
    checkpoint = opened(COMMIT, memo)
    in_a_worker = pickle.loads(pickle.dumps(checkpoint))
    assert in_a_worker.path(WEIGHTS, Progress()) == checkpoint.path(WEIGHTS, Progress()) == path
    assert hashed == [WEIGHTS]
    zero_a_stretch(path)
    for use in (
        lambda: in_a_worker.peek(WEIGHTS, 0, 8, Progress()),
        lambda: in_a_worker.folder(Progress()),
        checkpoint.check_unchanged,
    ):
        with pytest.raises(InputError, match="its SHA-256 differs"):
            use()


@pytest.mark.parametrize("from_cached_listing", [False, True])
def test_a_malformed_digest_counts_as_none(hub, tmp_path, from_cached_listing):
    memo, found = Memo(), set()
    for name in (NAME, "Owner/Other"):
        hub.masks = False
        snapshot = Path(snapshot_download(name, endpoint=hub.url, cache_dir=tmp_path / "hub"))
        hub.masks, data = True, (hub.folder / WEIGHTS).read_bytes()
        if from_cached_listing:
            files = {path.name: {"size": len(data), "lfs_sha256": "*" * 64} for path in snapshot.iterdir()}
            (trees := snapshot.parents[1] / "trees").mkdir(exist_ok=True)
            (trees / f"{COMMIT}.json").write_text(json.dumps({"files": files}))
        weights = open_checkpoint(name, COMMIT if from_cached_listing else None, memo, Progress()).weights
        assert weights == {WEIGHTS: hashlib.sha256(data).hexdigest()}
        found.add(weights[WEIGHTS])
        zero_a_stretch(hub.folder / WEIGHTS)
    assert len(found) == 2
