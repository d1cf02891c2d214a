"""Most commands begin with a build, and print its summary."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pipeline.building.executor import Executor, Policy
from pipeline.building.lockfile import Lockfile
from pipeline.building.outcomes import result_of
from pipeline.building.workspace import Invocation, SweepBuild, Workspace
from pipeline.cli.console import Console, table
from pipeline.config.stages import ATTACH, COMPILE
from pipeline.engine.nodes import Node
from pipeline.results import Build, Result, Step, exit_status, named_notes
from stages.errors import InputError
from stages.lib.sizes import format_size


def invocation(arguments: argparse.Namespace) -> Invocation:
    return Invocation(
        tuple(arguments.overrides), arguments.multirun, arguments.config_dir, arguments.config_name
    )


def locked_invocation(arguments: argparse.Namespace) -> tuple[Invocation, Lockfile | None]:
    """Return what is asked for and, with --locked, the lock file that it is laid over."""
    asked, lockfile = invocation(arguments), Lockfile.read(arguments.lock_file) if arguments.locked else None
    return lockfile.under(asked) if lockfile else asked, lockfile


@contextmanager
def building(
    arguments: argparse.Namespace,
    console: Console,
    *,
    needs: str | None = None,
    single: bool = False,
    runs_programs: bool = False,
    admit: Callable[[Workspace, SweepBuild, list[Node]], None] | None = None,
) -> Iterator[tuple[Workspace, Result]]:
    """Build what the arguments name, and keep it from gc until the block ends.

    `needs` is a stage that `until` must not leave out, and `single` refuses a sweep. The rest is `Policy`'s.
    """
    force = [name for names in arguments.force for name in names.split(",")]
    asked, lockfile = locked_invocation(arguments)
    rules = Policy(force, arguments.check, lockfile, runs_programs, admit)
    with Workspace(asked, console.progress) as workspace:
        if single and len(workspace.builds) > 1:
            raise InputError("This command takes one build, not a sweep. Give each key one value.")
        for build in workspace.alive:
            if needs and needs not in build.stages:
                raise InputError(
                    f"This command needs {needs}, which until={build.request.config.until} skips."
                )
        Executor(workspace, rules).run()
        yield workspace, result_of(workspace)


def summarise(workspace: Workspace, result: Result, show: Callable[[str], None]) -> None:
    """Show a line for each stage, the verdict, the paths and the notes."""
    largest = max((step.size for done in result.builds for step in done.stages), default=0)
    for build, done in zip(workspace.builds, result.builds, strict=True):
        if _was_begun(done):
            show("\n".join([heading(workspace, build), *_lines(done, largest)]))
        for name, other in done.companions.items():
            if _was_begun(other):
                show("\n".join([f"Its companion {name}, {other.model}:", *_lines(other, largest)]))
    for note in named_notes(zip(map(workspace.swept, workspace.builds), result.builds, strict=True)):
        show(f"Note: {note}")


def report_failures(workspace: Workspace, console: Console) -> int:
    """Show each error once, and return the exit status."""
    failed = [build for build in workspace.builds if build.failure]
    if failed and len(workspace.builds) > 1:
        console.aside(f"{len(failed)} of {len(workspace.builds)} builds failed.")
    for message in dict.fromkeys(str(build.failure) for build in failed):
        names = "; ".join(workspace.swept(build) for build in failed if str(build.failure) == message)
        console.error(f"[{names}] {message}" if names else message)
    return exit_status(build.failure for build in failed)


def heading(workspace: Workspace, build: SweepBuild) -> str:
    """Return the line that names a build, once its checkpoint has been opened."""
    assert build.checkpoint is not None
    title, swept = f"{build.checkpoint.label}: {describe(build)}", workspace.swept(build)
    return f"\n[{swept}] {title}" if swept else title


def describe(build: SweepBuild) -> str:
    """Return the target, precision and shapes of a build whose config was composed."""
    request = build.request
    words = [f"{request.precision} for {request.target_name}"]
    if len(build.nodes) > 1 or build.failure is None:
        # A part without state is compiled for its variants, of which the last is the largest.
        variants = request.parts[0].variants if len(build.nodes) > 1 else ()
        sizes = variants[-1] if variants else vars(request.shapes)
        words += [f"{name} {value}" for name, value in sizes.items() if value]
    return ", ".join(words)


def _was_begun(done: Build) -> bool:
    """A build that was refused needs no summary, since its error says all that there is to say."""
    return not isinstance(done.failure, InputError) and done.model is not None


def _lines(done: Build, largest: int) -> Iterator[str]:
    yield table([_row(step, largest) for step in done.stages], right=(2, 3))
    paths = {"onnx_path": done.onnx_path} if done.onnx_path else {}
    folders = {step.part: step.path for step in done.stages if step.stage in (COMPILE, ATTACH)}.values()
    rows = [[name, str(path)] for name, path in paths.items()]
    for (name, path), folder in zip(done.programs.items(), folders, strict=False):
        if folder:
            rows.append([name, str(path) if path else f"none; the compiler's inputs are in {folder}"])
    if done.validation and done.validation.get("ok"):
        yield f"Validation passed: {done.validation.get('summary', '')}"
        yield from (f"Warning: {warning}" for warning in done.validation.get("warnings", ()))
    for name, report in done.reports.items():
        if "summary" in report:
            yield f"{name.capitalize()}: {report['summary']}"
    if rows:
        yield table(rows, indent="")


def _row(step: Step, largest: int) -> list[str]:
    seconds = f"{step.seconds:.1f} s" if step.status != "skipped" else ""
    size = format_size(step.size, largest) if step.path else ""
    return [step.label, step.status, seconds, size, step.reason or ""]
