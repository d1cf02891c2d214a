"""This is the Python API. Each function imports what it needs, so that `import pipeline` costs nothing."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, cast

from pipeline.results import Result
from stages.lib.parts import Speculation
from stages.lib.runtime.options import RunOptions
from stages.progress import Progress

if TYPE_CHECKING:
    from stages.lib.runtime.program import Program


def build(
    *overrides: str | Sequence[str],
    multirun: bool = False,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str | None = None,
    force: str | Sequence[str] = (),
    check: bool = False,
    locked: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Result:
    """Build as `python -m pipeline` does with the same overrides, given one by one or as a list.

    `locked` is the path of a lock file. The other options are the flags of the same names.

    A config that cannot be read raises `InputError`. Any later failure is in the result, so that the
    other builds of a sweep are not lost: see `Result.ok` and `Result.raise_for_failure`.
    """
    from pipeline.building.executor import Executor, Policy
    from pipeline.building.lockfile import Lockfile
    from pipeline.building.outcomes import result_of
    from pipeline.building.workspace import Invocation, Workspace

    texts = tuple(text for given in overrides for text in _listed(given))
    invocation = Invocation(texts, multirun, Path(config_dir) if config_dir else None, config_name)
    lockfile = Lockfile.read(Path(locked)) if locked else None
    with Workspace(
        lockfile.under(invocation) if lockfile else invocation, progress or Progress()
    ) as workspace:
        Executor(workspace, Policy(_listed(force), check, lockfile)).run()
        return result_of(workspace)


def load_program(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    device_ids: Sequence[int] = (),
    sdk_root: str = "",
    kernels: str = "auto",
    ctx_len: int | None = None,
    full_batch_size: int | None = None,
    state_memory: str | int | None = None,
    speculation: Speculation | None = None,
    allow_failed: bool = False,
    progress: Progress | None = None,
) -> "Program":
    """Open a pack, or a program in a cache by its `qpc` or `qpc-<hash>` folder.

    The programs that it was built to run with are opened too, and gc leaves them alone until it is closed.
    One that is wrong on the kernels or device at hand raises `ValidationError`, unless `allow_failed`.
    A model of another use than `generate` gives that use's own object.
    """
    from pipeline.programs.finding import find_program
    from pipeline.programs.opening import open_program

    options = RunOptions(
        threads=threads,
        device_ids=tuple(device_ids),
        sdk_root=sdk_root,
        kernels=kernels,
        state_memory=state_memory,
        ctx_len=ctx_len,
        slots=full_batch_size,
        speculation=speculation,
    )
    progress = progress or Progress()
    with ExitStack() as locks:
        stored = find_program(Path(path).expanduser().resolve(), locks, progress)
        program = open_program(stored, options, progress, allow_failed=allow_failed)
        program.closing.push(locks.pop_all())
    for warning in stored.warnings:
        progress.note(f"Warning: {warning}")
    return cast("Program", program)


def _listed(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
