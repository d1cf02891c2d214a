"""Calls the Cloud AI 100 compiler, and explains its failures."""

import contextlib
import shlex
import subprocess
import tempfile
from collections import deque
from pathlib import Path

import psutil

from stages.errors import InputError, StageError
from stages.lib.targets.ai100 import sdk
from stages.lib.targets.ai100.inputs import BINARY, QPC
from stages.lib.targets.compile_options import VendorOptions
from stages.progress import Progress

LOG = "compile.log"
LOG_LINES_SHOWN = 30


def compile_program(out: Path, options: VendorOptions, arguments: list[str], progress: Progress) -> None:
    compiler = _installed_compiler(options)
    command = [str(compiler), *sdk.COMPILERS[compiler.name], *arguments]
    with progress.task(f"Compiling with SDK {options.sdk_version}; its log is {out / LOG}"):
        status = _run(command, out / LOG)
    binary = out / QPC / BINARY
    if status != 0 or not binary.is_file() or not binary.stat().st_size:
        raise StageError(
            f"{compiler.name} of SDK {options.sdk_version} {_ending(status)}. The command:\n"
            f"  {shlex.join(command)}\n{_last_words(out / LOG)}"
        )


def _installed_compiler(options: VendorOptions) -> Path:
    """Return the compiler, if it is of the version that this program's key names."""
    root, wanted = options.sdk_root, options.sdk_version
    if (compiler := sdk.find_compiler(root)) is None:
        raise InputError(
            f"No cache has this program for SDK {wanted}, and it cannot be compiled here: "
            f"{sdk.missing_compiler(root)}. Set hw.sdk_root, or leave out hw.sdk_version."
        )
    if (installed := sdk.apps_version(root)) not in (wanted, None):
        raise InputError(
            f"No cache has this program for SDK {wanted}, and the SDK at {root} is {installed}. "
            "Set hw.sdk_root, or leave out hw.sdk_version."
        )
    return compiler


def _run(command: list[str], log: Path) -> int:
    # In a folder of its own, so that whatever it leaves lands in neither the user's nor the artifact.
    with log.open("wb") as stream, tempfile.TemporaryDirectory(dir=log.parent) as scratch:
        try:
            process = subprocess.Popen(
                command, cwd=scratch, stdin=subprocess.DEVNULL, stdout=stream, stderr=subprocess.STDOUT
            )
        except OSError as error:
            raise StageError(f"{command[0]} does not start ({error.strerror}). Reinstall the SDK.") from error
        try:
            return process.wait()
        finally:
            if process.returncode is None:
                _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """End the compiler and its children, which would otherwise run on for hours."""
    with contextlib.suppress(psutil.NoSuchProcess):
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    process.wait()


def _ending(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status}" + (", as when memory runs out" if status == -9 else "")
    return f"failed with exit status {status}" if status else f"reported success, but wrote no {BINARY}"


def _last_words(log: Path) -> str:
    with log.open(encoding="utf-8", errors="replace") as stream:
        lines = deque((f"  {line.rstrip()}" for line in stream if line.strip()), LOG_LINES_SHOWN)
    return "\n".join(["Its last words:", *lines]) if lines else "It printed nothing."
