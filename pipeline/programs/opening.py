"""The one way to open a program. It refuses one that is known to be wrong here, or that proves to be."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from pipeline.engine.cache.index import Index
from pipeline.engine.keys import hash_of
from pipeline.programs.finding import StoredProgram
from pipeline.programs.provenance import runner_version
from pipeline.programs.verdicts import ALLOW_FAILED, RunnerIdentity, refuse_if_failed
from stages.errors import InputError, StageError, ValidationError
from stages.lib.ir.interface import WEIGHTS_FILES
from stages.lib.runtime.base_program import BaseProgram
from stages.lib.runtime.bundle import PartFiles
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.session import Session
from stages.lib.targets import open_session
from stages.progress import Progress

if TYPE_CHECKING:
    from stages.lib.runtime.program import Program


def open_program(
    stored: StoredProgram, options: RunOptions, progress: Progress, *, allow_failed: bool = False
) -> BaseProgram:
    """Open a program, with the warnings of its builds among its notes."""
    if (options.ctx_len or options.slots) and not stored.bundle.stateful_specs:
        raise InputError(f"The use {stored.use_name!r} keeps no state. Remove ctx_len and full_batch_size.")
    kernels = stored.target.host_kernels(options, next(iter(stored.bundle.programs.values())))
    notes = (*stored.warnings, *filter(None, [kernels.note]))
    open_part = partial(_open_session, options=options)
    bundle = replace(stored.bundle, notes=notes, has_same_bits=stored.has_same_bits)
    program = stored.use.open(bundle, open_part, options, progress)
    try:
        runner = RunnerIdentity(program.runner, runner_version(stored.target, options))
        verdicts = stored.provenance.verdicts if stored.provenance else ()
        if not allow_failed:
            refuse_if_failed(verdicts, runner, ALLOW_FAILED)
            for other in stored.companions:
                remedy = f"That is the verdict on its companion, {other.checkpoint.id}. {ALLOW_FAILED}"
                refuse_if_failed(other.verdicts, runner, remedy)
        is_judged = any(verdict.runner == runner for verdict in verdicts)
        if not is_judged and (fault := _probe_once(stored, program, options, runner, progress)):
            if not allow_failed:
                raise ValidationError(f"{fault} {ALLOW_FAILED}")
            program.notes = (*program.notes, fault)
        if bundle.prefixes:
            cast("Program", program).load_prefixes(stored.target.runner_version(options))
    except BaseException:
        program.close()
        raise
    return program


def _probe_once(
    stored: StoredProgram,
    program: BaseProgram,
    options: RunOptions,
    runner: RunnerIdentity,
    progress: Progress,
) -> str | None:
    """Return what the program's probe found wrong on this runner. Only the first load runs it."""
    if stored.probe is None:
        return None
    # A pack's script can add a binary, which its digest does not cover.
    binaries = [_stamp(path) for part in stored.bundle.programs.values() for path in part.binary.glob("*")]
    key = f"probe:{hash_of([stored.digest, runner, sorted(binaries)])}"
    with closing(Index(stored.index, progress)) as index:
        if not isinstance(fault := index.get(key), str):
            with progress.task(f"Checking the program on {runner.name}"):
                fault = stored.use.check(program, stored.probe, options)
            index.set(key, fault)
    if not fault:
        return None
    return (
        f"This program is wrong on {runner.name}, which its validation did not try. {fault} "
        "Run it on other kernels or another device, or build it here to find the cause."
    )


def _stamp(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return path.name, status.st_size, status.st_mtime_ns


def _open_session(part: PartFiles, options: RunOptions) -> Session:
    try:
        return open_session(part, options)
    except StageError as error:
        if link := next(filter(Path.is_symlink, part.folder.parent.glob(WEIGHTS_FILES)), None):
            raise InputError(
                f"{link} is a symbolic link, and ONNX Runtime reads no weights from outside their folder. "
                "Put the file itself there, or copy the pack with `cp -rL`."
            ) from error
        raise
