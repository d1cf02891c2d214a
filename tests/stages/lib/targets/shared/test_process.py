"""A vendor's tool stops with the process that started it, however that process ends."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from stages.lib.targets.shared.process import run_guarded
from tests.support.manual import ROOT

CALLER = """
import signal, sys
from pathlib import Path
from stages.lib.targets.shared.process import run_guarded
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
run_guarded([sys.executable, "-c", sys.argv[1]], Path(sys.argv[2]))
"""
STUBBORN_TOOL = """
import signal, subprocess
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
children = [subprocess.Popen(["sleep", "600"], start_new_session=leaves) for leaves in (False, True)]
print("ready", flush=True)
children[0].wait()
"""


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def eventually(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.02)
    return False


def assert_all_stop(processes):
    try:
        assert eventually(lambda: not any(map(is_running, processes)))
    finally:
        for process in filter(is_running, processes):
            process.kill()


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["process", "group"])
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL, signal.SIGTERM], ids=lambda n: n.name)
def test_the_tool_and_its_children_stop_when_their_caller_is_killed(tmp_path, number, send):
    (log := tmp_path / "log").touch()
    command = [sys.executable, "-c", CALLER, STUBBORN_TOOL, log]
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as caller:
        eventually(lambda: "ready" in log.read_text() or caller.poll() is not None)
        started = psutil.Process(caller.pid).children(recursive=True)
        send(caller.pid, number)
    assert_all_stop(started)
    assert len(started) == 4  # They are the guard, the tool and its two children.


@pytest.mark.parametrize(
    ("jobs", "victim", "number"),
    [(1, "build", "SIGKILL"), (2, "build", "SIGHUP"), (2, "build", "SIGKILL"), (2, "worker", "SIGKILL")],
)
@pytest.mark.slow
def test_the_vendors_compiler_stops_with_a_build_or_its_worker(build, sdk, jobs, victim, number):
    overrides = ("model=llama", "hw=ai100", "prefill_seq_len=16", "ctx_len=32", f"hw.sdk_root={sdk.root}")
    build(*overrides, "until=export")
    sdk.behave("hang")
    command = [sys.executable, "-m", "pipeline", *overrides, "until=compile", f"jobs={jobs}"]
    hangs_up = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    with subprocess.Popen(command, cwd=ROOT, preexec_fn=hangs_up) as running:
        try:
            assert eventually(lambda: (sdk.root / "child").exists() or running.poll() is not None)
            child = psutil.Process(int((sdk.root / "child").read_text()))
            compiler = child.parent()
            caller = compiler.parent().pid
            assert (caller == running.pid) == (jobs == 1)
            os.kill(caller if victim == "worker" else running.pid, signal.Signals[number])
            assert_all_stop([compiler, child])
        finally:
            running.kill()


def test_a_tool_that_ends_gives_its_status_and_leaves_no_child_or_file(tmp_path):
    script = "sleep 600 & echo $!; touch leftover; exit 3"
    log = tmp_path / "log"
    assert run_guarded(["sh", "-c", script], log) == 3
    assert list(tmp_path.iterdir()) == [log]
    with contextlib.suppress(psutil.NoSuchProcess):
        assert_all_stop([psutil.Process(int(log.read_text()))])


def test_a_tool_that_cannot_start_leaves_no_guard(tmp_path):
    before = psutil.Process().children()
    with pytest.raises(FileNotFoundError):
        run_guarded([str(tmp_path / "absent")], tmp_path / "log")
    assert set(psutil.Process().children()) <= set(before)
