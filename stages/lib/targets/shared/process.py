"""Runs a vendor's tool so that neither it nor its children outlive this process.

A process that is sent SIGKILL cannot clean up, so a guard does. The guard is this file run as a script. It
leads the tool's process group and reads a pipe from us, which the kernel closes however we end.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import psutil

LOG_LINES_SHOWN = 30
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def run_guarded(command: Sequence[str], log: Path) -> int:
    """Run the command with its output in `log`, and return its exit status.

    It runs in a scratch folder, so that whatever it leaves lands in neither the user's nor the artifact.
    """
    guard_command = [sys.executable, "-P", __file__]
    with (
        log.open("wb") as stream,
        tempfile.TemporaryDirectory(dir=log.parent) as scratch,
        subprocess.Popen(
            guard_command, stdin=subprocess.PIPE, stdout=stream, stderr=stream, process_group=0
        ) as guard,
    ):
        tool = subprocess.Popen(
            command,
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            stdout=stream,
            stderr=stream,
            process_group=guard.pid,
        )
        try:
            return tool.wait()
        finally:
            guard.communicate()
            tool.kill()  # It is dead already, unless someone killed the guard.
            tool.wait()


def ending(status: int) -> str:
    """Say how a tool failed, as the rest of a sentence about it."""
    if status < 0:
        return f"was ended by signal {-status}" + (", as when memory runs out" if status == -9 else "")
    return f"failed with exit status {status}"


def log_tail(log: Path) -> str:
    """Return the end of a tool's log, for an error message."""
    with log.open(encoding="utf-8", errors="replace") as stream:
        lines = deque(
            (f"  {_COLOUR.sub('', line).rstrip()}" for line in stream if line.strip()), LOG_LINES_SHOWN
        )
    return "\n".join(["Its last lines:", *lines]) if lines else "It printed nothing."


def _guard() -> None:
    """Wait for the end of stdin. Then kill this process group, and its descendants that have left it."""
    sys.stdin.buffer.read()
    try:
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) == os.getpid():
                    _kill_descendants(process)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


def _kill_descendants(process: psutil.Process) -> None:
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()


if __name__ == "__main__":
    _guard()
