"""Checkpoints from a stand-in for the Hub, served on loopback."""

import hashlib
import json
import pickle
import shutil
import sys
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from stages.errors import BuildError, InputError, StageError
from stages.lib.models.checkpoints import verification
from stages.lib.models.checkpoints.opening import open_checkpoint
from stages.progress import Progress
from tests.support.checkpoints import Memo, assert_same_tensors, edit_config
from tests.support.hub import COMMIT, HTML, LISTING, NAME, WEIGHTS, configure, serving


class Notes(Progress, list):
    note = list.append


@pytest.fixture
def hub(miniature, tmp_path, monkeypatch):
    with serving(miniature("llama"), tmp_path / "hub", monkeypatch) as server:
        yield server


def opened(revision=None, memo=None, progress=None, **options):
    memo = Memo() if memo is None else memo
    return open_checkpoint(NAME, revision, memo, Progress() if progress is None else progress, **options)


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
        configure(monkeypatch, HF_HUB_OFFLINE=True)
    else:
        hub.shutdown()
        hub.server_close()
    assert opened(memo=memo, progress=notes) == first
    cause = "the Hub is set to offline" if declared else "the Hub cannot be reached (ConnectError)"
    assert notes == [
        f"Using the download of {NAME} at aaaaaaaa, the last known commit of main, because {cause}."
    ]
    assert hub.requests == hub.waits == []


def test_offline_a_model_that_other_tools_downloaded_builds(hub, load, tmp_path, monkeypatch):
    snapshot_download(NAME, endpoint=hub.url, cache_dir=tmp_path / "hub")
    hub.requests.clear()
    configure(monkeypatch, HF_HUB_OFFLINE=True)
    assert_same_tensors(load(NAME).parameters(), load(hub.folder).parameters())
    assert hub.requests == []


def test_offline_a_model_that_is_not_downloaded_gets_the_remedy(hub, monkeypatch):
    configure(monkeypatch, HF_HUB_OFFLINE=True)
    with pytest.raises(InputError, match=r"not downloaded: the Hub is set to offline\. Unset HF_HUB_OFFLINE"):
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
        (HTML, "something other than the Hub answers. Check HF_ENDPOINT"),
        ((503, ""), "the Hub answers HTTP 503. Try again"),
        ((404, "RevisionNotFound"), r"Check model\.revision"),
        ((403, "GatedRepo"), "is gated"),
    ],
)
def test_the_hub_s_refusals_come_with_a_remedy(refusal, message, hub):
    hub.refusal = refusal
    with pytest.raises(InputError, match=message):
        opened()


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_server_error_on_a_small_file_is_tried_again_and_is_then_an_error(method, hub, tmp_path):
    name, memo = "generation_config.json", Memo()
    hub.failures[method, name] = [500] * 100
    for _ in range(2):  # What the first attempt downloaded must not pass for the whole checkpoint.
        with pytest.raises(InputError, match=f"its {name} is not downloaded: the Hub answers HTTP 500"):
            opened(memo=memo)
    hub.failures[method, name] = [500]
    assert name in opened(memo=memo).files


@pytest.mark.parametrize("request_", [("GET", LISTING), ("HEAD", WEIGHTS), ("GET", WEIGHTS)], ids=" ".join)
def test_a_rate_limit_is_waited_out(request_, hub, load):
    hub.mirror, hub.failures[request_] = True, [429]
    assert load(NAME).checkpoint.weights == load(hub.folder).checkpoint.weights
    assert hub.waits == [8]  # That is the stand-in's Retry-After, and huggingface_hub's second on top.


@pytest.mark.parametrize("by_us", [True, False])
@pytest.mark.parametrize(("refusal", "cause"), [((401, ""), "(HTTP 401)"), (HTML, "other than the Hub")])
def test_a_download_is_used_when_the_hub_refuses(refusal, cause, by_us, hub, tmp_path):
    memo, notes = Memo(), Notes()
    if by_us:
        opened(memo=memo).path(WEIGHTS, Progress())
    else:
        snapshot_download(NAME, endpoint=hub.url, cache_dir=tmp_path / "hub")
    hub.refusal = refusal
    checkpoint = opened(memo=memo, progress=notes)
    assert checkpoint.path(WEIGHTS, Progress()).read_bytes() == (hub.folder / WEIGHTS).read_bytes()
    (note,) = notes
    assert note.startswith(f"Using the download of {NAME}")
    assert cause in note


def test_a_failure_of_a_plain_download_is_not_blamed_on_xet(hub, monkeypatch):
    def fail(*_, **__):
        raise OSError("Consistency check failed")

    checkpoint = opened()
    configure(monkeypatch, HF_HUB_DISABLE_XET=False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(BuildError, match=f"Cannot fetch {WEIGHTS} of {NAME} into .*Consistency"):
        checkpoint.path(WEIGHTS, Progress())


def test_a_refusal_by_xet_names_the_remedy(hub, monkeypatch):
    checkpoint = opened()
    hub.uses_xet = True
    configure(monkeypatch, HF_HUB_DISABLE_XET=False)
    with pytest.raises(BuildError, match=r"from Xet.*403.*HF_HUB_DISABLE_XET=1"):
        checkpoint.path(WEIGHTS, Progress())
    configure(monkeypatch, HF_HUB_DISABLE_XET=True)
    assert checkpoint.path(WEIGHTS, Progress()).read_bytes() == (hub.folder / WEIGHTS).read_bytes()


@pytest.mark.parametrize(
    ("scheme", "remedy"), [("socks5", "pip install socksio"), ("socks", "Check HTTPS_PROXY")]
)
def test_a_proxy_that_cannot_be_used_names_the_remedy(scheme, remedy, hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("all_proxy", f"{scheme}://me:secret@127.0.0.1:{hub.server_port}")
    huggingface_hub.close_session()
    with pytest.raises(InputError, match=remedy) as raised:
        opened()
    assert "secret" not in str(raised.value)


def test_the_hub_s_timeouts_and_endpoint_are_huggingface_hub_s(hub, load, monkeypatch):
    configure(monkeypatch, HF_HUB_ETAG_TIMEOUT=60, HF_HUB_DOWNLOAD_TIMEOUT=70)
    hub.mirror, timeouts = True, set()

    def record(request):
        is_of_content = request.method == "GET" and "/resolve/" in request.url.path
        timeouts.add((is_of_content, request.extensions["timeout"]["read"]))

    huggingface_hub.get_session().event_hooks["request"].append(record)
    load(NAME).parameters()
    assert timeouts == {(False, 60), (True, 70)}


def test_transformers_finds_our_download_offline(hub, load, monkeypatch):
    load(NAME).parameters()
    configure(monkeypatch, HF_HUB_OFFLINE=True)
    hub.requests.clear()
    assert AutoModelForCausalLM.from_pretrained(NAME).config.model_type == "llama"
    assert len(AutoTokenizer.from_pretrained(NAME)) == 512
    assert hub.requests == []


def test_a_checkpoint_in_a_subfolder(hub, load, miniature, cli, monkeypatch):
    shutil.rmtree(hub.folder)
    inner = shutil.copytree(miniature("llama"), hub.folder / "runs/best")
    shutil.copytree(miniature("qwen2"), hub.folder / "other")
    (inner / "additional_chat_templates").mkdir()
    (inner / "additional_chat_templates/tools.jinja").write_text("{{ messages }}")
    memo, local = Memo(), load(inner).checkpoint
    assert "additional_chat_templates/tools.jinja" in local.files
    assert opened(memo=memo, subfolder="other").weights != local.weights
    remote = opened(memo=memo, subfolder="./runs/best/")
    assert (remote.files, remote.weights, remote.label) == (
        local.files,
        local.weights,
        f"{NAME}/runs/best@aaaaaaaa",
    )
    assert remote.peek(WEIGHTS, 0, 8, Progress()) == (inner / WEIGHTS).read_bytes()[:8]
    assert remote.path(WEIGHTS, Progress()).read_bytes() == (inner / WEIGHTS).read_bytes()
    for overrides, message in {
        (f"model={NAME}",): "subfolders (other, runs/best), add model.subfolder",
        (f"model={NAME}/runs/best",): "add model.subfolder=runs/best",
        (f"model={NAME}", "model.subfolder=absent"): f"{NAME}/absent has no config.json",
        (f"model={NAME}", "model.subfolder=../x"): "Give a path inside the repository",
    }.items():
        assert message in " ".join(cli(*overrides).stderr.split())
    configure(monkeypatch, HF_HUB_OFFLINE=True)
    assert opened(subfolder="runs/best").weights == local.weights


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
        lambda: in_a_worker.path(WEIGHTS, Progress()),
        checkpoint.check_unchanged,
    ):
        with pytest.raises(InputError, match="its SHA-256 differs"):
            use()


@pytest.mark.parametrize("from_cached_listing", [False, True])
def test_a_malformed_digest_counts_as_none(hub, tmp_path, from_cached_listing):
    memo, found = Memo(), set()
    for name in (NAME, "Owner/Other"):
        hub.masks, hub.refusal = False, None
        snapshot = Path(snapshot_download(name, endpoint=hub.url, cache_dir=tmp_path / "hub"))
        hub.masks, data = True, (hub.folder / WEIGHTS).read_bytes()
        if from_cached_listing:
            files = {path.name: {"size": len(data), "lfs_sha256": "*" * 64} for path in snapshot.iterdir()}
            (trees := snapshot.parents[1] / "trees").mkdir(exist_ok=True)
            (trees / f"{COMMIT}.json").write_text(json.dumps({"files": files}))
            hub.refusal = (503, "")
        weights = open_checkpoint(name, COMMIT if from_cached_listing else None, memo, Progress()).weights
        assert weights == {WEIGHTS: hashlib.sha256(data).hexdigest()}
        found.add(weights[WEIGHTS])
        zero_a_stretch(hub.folder / WEIGHTS)
    assert len(found) == 2
