"""The build that most commands begin with, and its summary."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from pipeline.cli.arguments import invocation, policy
from pipeline.cli.console import Console, table
from pipeline.execution.executor import Executor
from pipeline.execution.outcomes import result_of
from pipeline.graph.nodes import Node
from pipeline.results import Build, Result, Step, exit_status
from pipeline.units import format_size
from pipeline.workspace import Member, Workspace
from stages.errors import InputError


@contextmanager
def building(
    arguments: argparse.Namespace,
    console: Console,
    *,
    needs: str | None = None,
    single: bool = False,
    runs_programs: bool = False,
    admit: Callable[[Member, list[Node]], None] | None = None,
) -> Iterator[tuple[Workspace, Result]]:
    """Build what the arguments name, and keep it from gc until the block ends.

    `needs` is a stage that `until` must not leave out, and `single` refuses a sweep. The rest is `Policy`'s.
    """
    asked, rules = invocation(arguments), replace(policy(arguments), runs_programs=runs_programs, admit=admit)
    with Workspace(rules.lockfile.under(asked) if rules.lockfile else asked, console.progress) as workspace:
        if single and len(workspace.members) > 1:
            raise InputError("This command takes one build, not a sweep. Give each key one value.")
        for member in workspace.alive:
            if needs and needs not in member.stages:
                raise InputError(
                    f"This command needs {needs}, which until={member.request.config.until} skips."
                )
        Executor(workspace, rules).run()
        yield workspace, result_of(workspace)


def summarise(workspace: Workspace, result: Result, show: Callable[[str], None]) -> None:
    """A line for each stage, the verdict, the paths and the notes."""
    for member, build in zip(workspace.members, result.builds, strict=True):
        if _was_begun(build):
            show("\n".join([heading(workspace, member), *_lines(build)]))
    for note in dict.fromkeys(note for build in result.builds for note in build.notes):
        show(f"Note: {note}")


def report_failures(workspace: Workspace, console: Console) -> int:
    """Show each error once, and return the exit status."""
    failed = [member for member in workspace.members if member.failure]
    if failed and len(workspace.members) > 1:
        console.aside(f"{len(failed)} of {len(workspace.members)} builds failed.")
    for message in dict.fromkeys(str(member.failure) for member in failed):
        names = "; ".join(workspace.swept(member) for member in failed if str(member.failure) == message)
        console.error(f"[{names}] {message}" if names else message)
    return exit_status(member.failure for member in failed)


def heading(workspace: Workspace, member: Member) -> str:
    """Of a member whose checkpoint has been opened."""
    title, swept = f"{member.nodes[0].checkpoint.label}: {describe(member)}", workspace.swept(member)
    return f"\n[{swept}] {title}" if swept else title


def describe(member: Member) -> str:
    """The target, precision and shapes of a member whose config was composed."""
    request = member.request
    words = [f"{request.precision} for {request.target_name}"]
    if len(member.nodes) > 1 or member.failure is None:
        words += [f"{name} {value}" for name, value in vars(request.shapes).items() if value]
    return ", ".join(words)


def _was_begun(build: Build) -> bool:
    """Of a build that was refused, the error says all that there is to say."""
    return not isinstance(build.failure, InputError) and build.model is not None


def _lines(build: Build) -> Iterator[str]:
    yield table([_row(step) for step in build.stages], right=(2, 3))
    paths = {"onnx_path": build.onnx_path} if build.onnx_path else {}
    folders = [step.path for step in build.stages if step.stage == "compile"]
    rows = [[name, str(path)] for name, path in paths.items()]
    for (name, path), folder in zip(build.programs.items(), folders, strict=False):
        if folder:
            rows.append([name, str(path) if path else f"none; the compiler's inputs are in {folder}"])
    if build.validation and build.validation.get("ok"):
        yield f"Validation passed: {build.validation.get('summary', '')}"
    if rows:
        yield table(rows, indent="")


def _row(step: Step) -> list[str]:
    seconds = f"{step.seconds:.1f} s" if step.status != "skipped" else ""
    return [step.label, step.status, seconds, format_size(step.size) if step.path else "", step.reason or ""]
