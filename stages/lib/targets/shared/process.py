"""Runs a vendor's tool so that neither it nor its children outlive this process.

A process that is sent SIGKILL cannot clean up, so a guard does. The guard is this file run as a script. It
leads the tool's process group and reads a pipe from us, which the kernel closes however we end.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil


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
