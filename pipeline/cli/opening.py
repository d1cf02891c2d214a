"""A command that runs one program opens what --program names, or else builds what the overrides say."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from pipeline.cli.arguments import add_build_arguments
from pipeline.cli.console import Console, ReportedError
from stages.errors import ValidationError

if TYPE_CHECKING:
    from pipeline.building.workspace import SweepBuild, Workspace
    from pipeline.engine.nodes import Node
    from pipeline.programs.finding import StoredProgram
    from stages.lib.runtime.options import RunOptions
    from stages.lib.runtime.program import Program

    Admit = Callable[[Workspace, SweepBuild, list[Node]], None]


@dataclass(frozen=True)
class Found:
    """A program of any use, which has been checked or built and is not open yet."""

    stored: "StoredProgram"
    options: "RunOptions"
    name: str
    provenance: dict[str, Any] | None

    def options_with(self, default_slots: int) -> "RunOptions":
        """A program that can be resized gets these slots, unless its build or the overrides chose some."""
        spec = self.stored.bundle.main_spec
        if spec.resizable and spec.shapes and spec.shapes.slots == 1 and spec.shapes.full_batch_size is None:
            return replace(self.options, slots=self.options.slots or default_slots)
        return self.options


@dataclass(frozen=True)
class Opened:
    program: "Program"
    name: str
    """The checkpoint's Hub id, or the name of its folder or miniature."""
    provenance: dict[str, Any] | None


def add_program_arguments(group: argparse._ActionsContainer, *, several: bool = False) -> None:
    """Add the flags of every command that runs a program."""
    text = (
        "Run this pack, or this program's folder in its cache, in place of a build. Nothing is built or "
        "downloaded, so only the keys that apply at run time may be given."
    )
    if several:
        text += " Clients call it by NAME, if you give one."
        group.add_argument("--program", action="append", default=[], metavar="[NAME=]PATH", help=text)
    else:
        group.add_argument("--program", type=Path, metavar="PATH", help=text)
    group.add_argument(
        "--allow-failed",
        action="store_true",
        help="Run a program although it is known to be wrong on this machine's kernels or device.",
    )
    add_build_arguments(group)


@contextmanager
def opened_program(
    arguments: argparse.Namespace, console: Console, admit: "Admit | None" = None
) -> Iterator[Opened]:
    """Keep a program that generates open until the block ends."""
    with (
        found_program(arguments, console, generating(admit)) as found,
        open_stored(found.stored, found.options, arguments, console) as program,
    ):
        yield Opened(program, found.name, found.provenance)


def found_program(
    arguments: argparse.Namespace, console: Console, admit: "Admit | None" = None
) -> AbstractContextManager[Found]:
    """Keep the program from gc until the block ends. `admit` may refuse a build before it starts.

    A build that fails is shown, and ends the command.
    """
    return _given(arguments, console) if arguments.program else _built(arguments, console, admit)


@contextmanager
def _given(arguments: argparse.Namespace, console: Console) -> Iterator[Found]:
    from pipeline.cli.given_program import given_program

    with given_program(arguments, console) as given:
        yield Found(given.stored, given.run_options, given.name, given.as_build().provenance)


@contextmanager
def _built(arguments: argparse.Namespace, console: Console, admit: "Admit | None") -> Iterator[Found]:
    from pipeline.building.recording import stored_program
    from pipeline.cli.building import building, report_failures, summarise

    built = building(arguments, console, needs="compile", single=True, runs_programs=True, admit=admit)
    with built as (workspace, result):
        (build,), (done,) = workspace.builds, result.builds
        if not may_run(build, arguments):
            console.document({**result.to_json(), "error": done.error})
            raise ReportedError(report_failures(workspace, console))
        if any(step.status != "cached" for step in done.stages):
            summarise(workspace, result, console.aside)
        assert build.provenance is not None
        name, stored = build.provenance.for_shipping().checkpoint.id, stored_program(workspace, build)
        yield Found(stored, build.request.run_options, name, done.provenance)


def generating(admit: "Admit | None") -> "Admit":
    """Return a check that first refuses a model which does not generate, as soon as its use is known."""

    def check(workspace: "Workspace", build: "SweepBuild", missing: list["Node"]) -> None:
        build.request.require_generation("This command")
        if admit:
            admit(workspace, build, missing)

    return check


def may_run(build: "SweepBuild", arguments: argparse.Namespace) -> bool:
    """Say whether a build succeeded, or failed only its validation and the user insists."""
    has_verdict = isinstance(build.failure, ValidationError) and build.provenance is not None
    return build.failure is None or (has_verdict and arguments.allow_failed)


def open_stored(
    stored: "StoredProgram", options: "RunOptions", arguments: argparse.Namespace, console: Console
) -> "Program":
    """Open a program that generates, as the flags say."""
    from pipeline.programs.opening import open_program
    from stages.lib.uses import require_generation

    require_generation(stored.use_name, "This command")
    return cast(
        "Program", open_program(stored, options, console.progress, allow_failed=arguments.allow_failed)
    )
