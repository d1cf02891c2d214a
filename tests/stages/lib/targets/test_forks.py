"""A fork of a process that has loaded a program is refused the program, and never hangs."""

import json
import os
import subprocess
import sys

import pytest

import pipeline
from tests.stages.lib.runtime.forking import outcome, tokens
from tests.support.manual import ROOT


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_child_is_refused_and_exits_and_the_parent_goes_on(build, request, monkeypatch, target):
    if target == "gpu":
        request.getfixturevalue("adapter")
        if (loader := ROOT / ".tools/lib/libvulkan.so.1").exists():
            monkeypatch.setenv("LD_PRELOAD", str(loader))
        monkeypatch.delenv("LP_NUM_THREADS", raising=False)  # A real driver has threads too.
    path = build("model=llama", f"hw={target}", "until=compile").step("compile").path
    command = [sys.executable, "-m", "tests.stages.lib.runtime.forking", path]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    _, idle, busy, parent = map(json.loads, ran.stdout.splitlines())
    tokens = parent["tokens"][0]
    assert parent == {"statuses": [0, 0, 0], "tokens": [tokens] * 3}
    assert idle == {"generate": "refused", "close": None, "load": tokens if target == "cpu" else "refused"}
    assert busy == idle | {"cancel": None, "wait": "refused"}


def test_a_child_that_closes_a_program_leaves_the_card_to_its_parent(build, sdk):
    path = build("model=llama", "hw=ai100", f"hw.sdk_root={sdk.root}", "until=compile").step("compile").path
    sdk.plug_in()
    with pipeline.load_program(path, sdk_root=str(sdk.root)) as program:
        if not (child := os.fork()):
            status = 1
            try:
                is_refused = outcome(lambda: tokens(program)) == "refused"
                program.close()
                status = 0 if is_refused and sys.modules["qaicrt"].active else 1
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
