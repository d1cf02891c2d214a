"""A pack that changes while it is served gives its old answers or errors, and never kills the server."""

import os
import shutil
import subprocess

import pytest

from stages.lib.ir.interface import WEIGHTS_FILE
from tests.pipeline.server.running import as_command

ASKED = {"prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def packs(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs")
    for seed in "01":
        ran = cli("pack", "model=llama", f"model.seed={seed}", "--out", folder / seed)
        assert ran.status == 0, ran.stderr
    return folder


def answer(server):
    status, reply = server.fetch("/v1/completions", ASKED)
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
