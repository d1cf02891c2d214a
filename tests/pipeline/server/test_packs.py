"""Several packs share a server. One that changes is replaced on request, and never kills the server."""

import io
import json
import os
import shutil
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from pipeline.cli.arguments import parse
from pipeline.cli.console import Console
from pipeline.cli.serving import Deployment
from pipeline.server.limits import Limits
from stages.errors import InputError
from stages.lib.ir.interface import WEIGHTS_FILE
from tests.pipeline.server.running import PATIENCE_S, as_command, serving, wait_until
from tests.pipeline.server.soak import PATHS_BY_USE, replace_pack, soak
from tests.support.adapters import write_adapter
from tests.support.checkpoints import miniature

ASKED = {"prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def packs(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs")
    for seed in "01":
        ran = cli("pack", "model=llama", f"model.seed={seed}", "--out", folder / seed)
        assert ran.status == 0, ran.stderr
    return folder


def answer(server, model=None):
    status, reply = server.fetch("/v1/completions", ASKED | {"model": model})
    return reply["choices"][0]["text"] if status == 200 else status


@pytest.mark.parametrize("event", ["copy", pytest.param("truncate", marks=pytest.mark.slow)])
def test_a_rename_changes_nothing_and_a_write_fails_requests_and_health(packs, tmp_path, event):
    live = shutil.copytree(packs / "0", tmp_path / "live")
    with as_command("serve", "--program", live) as server:
        before = answer(server)
        served = live.rename(tmp_path / "old")
        shutil.copytree(packs / "1", live)
        assert isinstance(before, str) and (answer(server), server.fetch("/health")[0]) == (before, 200)

        stream = server.send("/v1/completions", ASKED | {"max_tokens": 4000, "stream": True}).getresponse()
        stream.readline()  # The program is running now.
        if event == "copy":
            subprocess.run(["cp", "-r", f"{packs}/1/.", served], check=True)
        else:
            os.truncate(served / "language" / WEIGHTS_FILE, 0)
        stream.read()
        assert (server.fetch("/health")[0], answer(server)) == (503, 500)


@contextmanager
def deployed(programs, *words):
    """Give a deployment of these names and paths, and a server of it in this process."""
    console = Console(io.StringIO(), io.StringIO(), json=False)
    with ExitStack() as closing:
        deployment = Deployment(programs, parse(["serve", *words])[1], console, Limits(), closing)
        with serving(deployment.models) as server:
            yield deployment, server


def test_programs_have_their_own_names_and_share_one_budget(packs):
    programs = [("a", packs / "0"), ("b/c", packs / "1")]
    with deployed(programs, "hw.state_memory=8MB", "ctx_len=64") as (deployment, server):
        assert answer(server) == answer(server, "a") != answer(server, "b/c") != answer(server, "d") == 404
        first, second = server.client.models.list()
        assert (first.id, second.id, first.checkpoint, first.max_model_len) == (
            "a",
            "b/c",
            "llama miniature",
            64,
        )
        said = server.client.completions.create(model="b/c", prompt="a", max_tokens=1).system_fingerprint
        assert said == f"cpu-{second.precision}-{second.digest}" != first.system_fingerprint
        assert [model.program.sequences.allocator.budget for model in deployment.models] == [4 * 10**6] * 2
        assert [server.metric("generated_tokens_total", model=name) for name in ("a", "b/c")] == [16, 9]


def test_a_merged_adapter_is_served_under_its_own_name(tmp_path):
    write_adapter(base := miniature("llama", tmp_path), tmp_path / "support")
    with deployed([(None, None)], f"model={tmp_path / 'support'}", "until=compile") as (_, server):
        (entry,) = server.client.models.list()
        assert (entry.id, entry.merged_adapter, entry.checkpoint) == ("support", "support", base.name)
        assert answer(server, base.name) == 404 and entry.digest and entry.digest in entry.system_fingerprint


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--program=a={0}", "--program=a={1}"], "Two models are called 'a'"),
        (["--program={0}", "--program={1}"], "Two models are called 'llama miniature'"),
        (["--program={0}", "--program=b={1}", "--model-name=a"], "--model-name names a single program"),
        (["--program=a="], "Give PATH or NAME=PATH"),
    ],
)
def test_names_that_will_not_do_are_refused(cli, packs, flags, words):
    ran = cli("serve", "--port=0", *(flag.format(packs / "0", packs / "1") for flag in flags))
    assert (ran.status, words in ran.stderr) == (2, True), ran.stderr


def test_a_request_under_way_ends_on_the_old_program_while_new_ones_get_the_new(
    packs, tmp_path, steer, caplog
):
    live, gate = shutil.copytree(packs / "0", tmp_path / "live"), threading.Event()
    with deployed([("a", live), ("b", packs / "1")]) as (deployment, server):
        (old, other), before, after = deployment.models, answer(server, "a"), answer(server, "b")
        live.rename(tmp_path / "old")
        shutil.copytree(packs / "1", live, ignore=shutil.ignore_patterns(WEIGHTS_FILE))
        deployment.replace_changed()
        assert answer(server, "a") == before and "a stays as it was" in caplog.text

        shutil.copytree(packs / "1", live, dirs_exist_ok=True)
        steer(old.program, lambda step, logits: step and gate.wait(PATIENCE_S))
        under_way = server.send("/v1/completions", ASKED)
        wait_until(lambda: old.program.load.running)
        (replacing := threading.Thread(target=deployment.replace_changed)).start()
        wait_until(lambda: old not in deployment.models)
        assert answer(server, "a") == after != before and replacing.is_alive()
        gate.set()
        assert json.load(under_way.getresponse())["choices"][0]["text"] == before
        replacing.join()
        assert other in deployment.models
        with pytest.raises(InputError, match="closed"):
            old.program.generate([[5]])


@pytest.mark.slow
def test_three_packs_share_a_mixed_load_and_one_is_replaced_midway(cli, packs, text_model, tmp_path):
    for use in ("embed", "rerank"):
        assert cli("pack", f"model={text_model(f'{use}/bert')}", "--out", tmp_path / use).status == 0
    (live := tmp_path / "chat").symlink_to(packs / "0")
    programs = [f"--program={name}={tmp_path / name}" for name in ("chat", "embed", "rerank")]
    with (
        (tmp_path / "log").open("w") as log,
        as_command("serve", *programs, "ctx_len=256", "--log-format=json", stderr=log) as server,
    ):
        before = answer(server)
        outcomes = soak(server, 120, seed=0, midway=partial(replace_pack, server, live, packs / "1"))
        after = answer(server)
        assert isinstance(after, str) and after != before and answer(server, "embed") == 400
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines() if line.startswith("{")]
    answered = [
        (line["model"], line["path"]) for line in lines if line.get("status") == 200 and "model" in line
    ]
    paths = {(use.replace("generate", "chat"), path) for use, own in PATHS_BY_USE.items() for path in own}
    assert {*answered} == paths and len(answered) >= outcomes["answered"]
    assert sum(line["message"].startswith("Closed ") for line in lines) == 1
