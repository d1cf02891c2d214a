"""Calls the Cloud AI 100 compiler, and explains its failures."""

import shlex
from collections import deque
from itertools import filterfalse
from pathlib import Path

from stages.errors import InputError, StageError
from stages.lib.targets.ai100.compiler.inputs import BINARY, QPC
from stages.lib.targets.ai100.compiler.node_precision import names_no_nodes
from stages.lib.targets.ai100.device import sdk
from stages.lib.targets.compile_options import VendorOptions
from stages.lib.targets.shared.process import run_guarded
from stages.progress import Progress

LOG = "compile.log"
LOG_LINES_SHOWN = 30


def compile_program(out: Path, options: VendorOptions, arguments: list[str], progress: Progress) -> None:
    """Run the compiler, and raise unless it exits with status 0 and has written a binary."""
    compiler = _installed_compiler(options)
    command = [str(compiler), *sdk.COMPILERS[compiler.name], *filterfalse(names_no_nodes, arguments)]
    with progress.task(f"Compiling with SDK {options.sdk_version}; its log is {out / LOG}"):
        try:
            status = run_guarded(command, out / LOG)
        except OSError as error:
            if error.filename != command[0]:
                raise
            raise StageError(f"{compiler} does not start ({error.strerror}). Reinstall the SDK.") from error
    binary = out / QPC / BINARY
    if status != 0 or not binary.is_file() or not binary.stat().st_size:
        raise StageError(
            f"{compiler.name} of SDK {options.sdk_version} {_ending(status)}. The command:\n"
            f"  {shlex.join(command)}\n{_log_tail(out / LOG)}"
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


def _ending(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status}" + (", as when memory runs out" if status == -9 else "")
    return f"failed with exit status {status}" if status else f"reported success, but wrote no {BINARY}"


def _log_tail(log: Path) -> str:
    with log.open(encoding="utf-8", errors="replace") as stream:
        lines = deque((f"  {line.rstrip()}" for line in stream if line.strip()), LOG_LINES_SHOWN)
    return "\n".join(["Its last lines:", *lines]) if lines else "It printed nothing."
