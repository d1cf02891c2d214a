"""Calls the Cloud AI 100 compiler, and explains its failures."""

import shlex
from itertools import filterfalse
from pathlib import Path

from stages.errors import InputError, StageError
from stages.lib.targets.ai100.compiler.inputs import BINARY, QPC
from stages.lib.targets.ai100.compiler.node_precision import names_no_nodes
from stages.lib.targets.ai100.device import sdk
from stages.lib.targets.compile_options import VendorOptions
from stages.lib.targets.shared.process import ending, log_tail, run_guarded
from stages.progress import Progress

LOG = "compile.log"


def compile_program(out: Path, options: VendorOptions, arguments: list[str], progress: Progress) -> None:
    """Run the compiler, and raise unless it exits with status 0 and has written a binary."""
    compiler, able = _installed_compiler(options), sdk.compilers_for(arguments)
    if compiler.name not in able:
        raise InputError(f"{compiler} knows no chip but the AI 100. Install an SDK that has qaic-compile.")
    command = [str(compiler), *able[compiler.name], *filterfalse(names_no_nodes, arguments)]
    with progress.task(f"Compiling with SDK {options.sdk_version}; its log is {out / LOG}"):
        try:
            status = run_guarded(command, out / LOG)
        except OSError as error:
            if error.filename != command[0]:
                raise
            raise StageError(f"{compiler} does not start ({error.strerror}). Reinstall the SDK.") from error
    binary = out / QPC / BINARY
    if status != 0 or not binary.is_file() or not binary.stat().st_size:
        outcome = ending(status) if status else f"reported success, but wrote no {BINARY}"
        raise StageError(
            f"{compiler.name} of SDK {options.sdk_version} {outcome}. The command:\n"
            f"  {shlex.join(command)}\n{log_tail(out / LOG)}"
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
