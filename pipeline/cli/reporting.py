"""The --report flag writes a build's result as a page or a table."""

import argparse
import importlib
import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.building.workspace import SweepBuild, Workspace
from pipeline.cli.console import Console
from pipeline.engine.atomic import replace_file
from pipeline.engine.cache.index import nearest_existing
from pipeline.engine.cache.remote_files import redact
from pipeline.results import Build, Result
from stages.errors import InputError
from stages.lib.estimates import device_bytes
from stages.lib.ir.interface import WEIGHTS_FILES

if TYPE_CHECKING:  # Only a build that writes a report pays for importing it.
    from pipeline.cli.given_program import GivenProgram
    from pipeline.report.content import Bench, ReportedBuild, SweepReport

FORMATS = {".html": "page", ".md": "markdown", ".csv": "spreadsheet"}
"""The module of `pipeline.report` that renders each."""


def add_report_argument(group: argparse._ActionsContainer) -> None:
    text = f"also write a report: {', '.join(FORMATS)}; repeatable"
    group.add_argument("--report", type=_destination, action="append", default=[], metavar="FILE", help=text)


def write_reports(
    arguments: argparse.Namespace,
    console: Console,
    workspace: Workspace,
    result: Result,
    benches: "Mapping[SweepBuild, Bench] | None" = None,
    *,
    is_plan: bool = False,
) -> None:
    """`benches` is None unless the command is `bench`."""
    if not arguments.report:
        return
    from pipeline.report.content import SweepReport

    builds = workspace.builds
    entries = [
        _entry(workspace.swept(build), build, done, (benches or {}).get(build))
        for build, done in zip(builds, result.builds, strict=True)
    ]
    swept = [
        one.key for one, other in zip(builds[0].settings, builds[-1].settings, strict=True) if one != other
    ]
    command = _command(workspace, ["plan"] * is_plan + ["bench"] * (benches is not None))
    _write(SweepReport(command, swept, entries, is_plan), arguments, console)


def write_program_reports(
    arguments: argparse.Namespace,
    console: Console,
    given: "GivenProgram",
    done: Build,
    bench: "Bench | None" = None,
) -> None:
    """Write the reports of `bench` or `evaluate` on a program that --program names."""
    from pipeline.report.content import ReportedBuild, SweepReport

    spec = given.spec
    assert spec.shapes is not None
    settings = {"target": spec.target, "precision": spec.precision, **asdict(spec.shapes)}
    folders = {part.folder.parent for part in given.stored.bundle.programs.values()}
    size = sum(path.stat().st_size for folder in folders for path in folder.glob(WEIGHTS_FILES))
    words = ["bench" if bench else "evaluate", "--program", str(arguments.program), *done.overrides]
    entry = ReportedBuild(given.name, settings, done, bench=bench, size=size)
    _write(SweepReport(shlex.join(["python", "-m", "pipeline", *words]), [], [entry]), arguments, console)


def _write(report: "SweepReport", arguments: argparse.Namespace, console: Console) -> None:
    for path in arguments.report:
        text = importlib.import_module(f"pipeline.report.{FORMATS[path.suffix.lower()]}").render(report)
        replace_file(path, text.encode(errors="backslashreplace"))
        console.aside(f"Wrote {path}")


def _destination(text: str) -> Path:
    """Checked now, so that a typo does not cost the results of a long run."""
    path = Path(text).expanduser().absolute()
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"--report {text} must end in one of {', '.join(FORMATS)}, which picks its format.")
    existing = nearest_existing(path)
    if existing.is_dir() == (existing == path) or not os.access(existing, os.W_OK):
        raise InputError(f"--report {text} cannot be written, because of {existing}. Give another path.")
    return path


def _entry(name: str, build: SweepBuild, done: Build, bench: "Bench | None") -> "ReportedBuild":
    from pipeline.report.content import ReportedBuild

    settings: dict[str, str | int | None] = {}
    memory, size, sizing, is_uncompiled = None, None, [], False
    # A build may have failed at any of these, and the report gives that error.
    with suppress(InputError):
        if build.stages:
            request = build.request
            settings |= {"target": request.target_name, "precision": request.precision}
            is_uncompiled = request.target.uncompiled_note in done.notes
            settings |= asdict(request.shapes)
            if request.known_facts:
                memory, sizing = device_bytes(request), request.sizings
            size = sum(step.size for step in done.stages if step.stage == "export")
            if memory and (not size or request.precision.exported_as != request.precision):
                size = memory[0]
    return ReportedBuild(
        name or done.model or "The build", settings, done, memory, bench, size, sizing, is_uncompiled
    )


def _command(workspace: Workspace, first: list[str]) -> str:
    invocation = workspace.invocation
    words = first + ["-m"] * invocation.multirun
    for flag, value in {
        "--config-dir": invocation.config_dir,
        "--config-name": invocation.config_name,
    }.items():
        words += [flag, str(value)] if value else []
    return shlex.join(["python", "-m", "pipeline", *words, *map(redact, invocation.overrides)])
