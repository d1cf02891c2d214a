"""The --report flag writes a build's result as a page or a table."""

import argparse
import importlib
import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.building.workspace import Invocation, SweepBuild, Workspace
from pipeline.cli.building import invocation
from pipeline.cli.console import Console
from pipeline.engine.atomic import replace_file
from pipeline.engine.cache.index import nearest_existing
from pipeline.engine.cache.remote_files import redact
from pipeline.results import Build, Result
from stages.errors import BuildError, InputError
from stages.lib.estimates import compiled_weight_bytes, device_bytes
from stages.lib.ir.interface import WEIGHTS_FILES

if TYPE_CHECKING:  # Only a build that writes a report pays for importing it.
    from pipeline.choosing.search import Search
    from pipeline.choosing.trials import Trials
    from pipeline.cli.given_program import GivenProgram
    from pipeline.report.content import Bench, ReportedBuild, SweepReport

FORMATS = {".html": "page", ".md": "markdown", ".csv": "spreadsheet"}
"""The module of `pipeline.report` that renders each."""


def add_report_argument(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--report",
        type=_destination,
        action="append",
        default=[],
        metavar="FILE",
        help="Also write a report. The file's ending chooses its form: `.html` for people, `.md` for a CI "
        "job's summary, or `.csv` for a spreadsheet.",
    )


def add_prompt_argument(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--report-prompt",
        action="append",
        default=[],
        metavar="TEXT",
        help="Show the builds' answers to this side by side, in an HTML report. Without the flag, the "
        "prompts are the first few of `evaluate.data`, or else three of our own.",
    )


def check_prompts(arguments: argparse.Namespace) -> None:
    if arguments.report_prompt and not _has_page(arguments):
        raise InputError("--report-prompt is for an HTML report. Add --report FILE.html.")
    if arguments.report_prompt and getattr(arguments, "program", None):
        raise InputError("--report-prompt compares builds. To prompt --program, use the `generate` command.")


def _has_page(arguments: argparse.Namespace) -> bool:
    return any(path.suffix.lower() == ".html" for path in arguments.report)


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
        _entry(workspace.swept(build), workspace, build, done, (benches or {}).get(build))
        for build, done in zip(builds, result.builds, strict=True)
    ]
    swept = [
        one.key for one, other in zip(builds[0].settings, builds[-1].settings, strict=True) if one != other
    ]
    command = _command(workspace.invocation, ["plan"] * is_plan + ["bench"] * (benches is not None))
    report = SweepReport(command, swept, entries, is_plan)
    if not is_plan and (len(builds) > 1 or arguments.report_prompt):
        report = _tried(report, [(workspace, build) for build in builds], arguments)
    _write(report, arguments, console)


def write_choice_reports(
    arguments: argparse.Namespace, console: Console, search: "Search", trials: "Trials", notes: list[str]
) -> None:
    if not arguments.report:
        return
    from pipeline.choosing import verdict
    from pipeline.report.content import Choice, SweepReport

    tried, best = [trials.done[candidate] for candidate in search.tried], search.best
    entries = [
        replace(
            _entry(each.name, trial.workspace, trial.build, trial.result),
            speed=each.speed,
            outcome=verdict.outcome(search, each),
        )
        for each, trial in zip(search.tried, tried, strict=True)
    ]
    why = verdict.why_best(search) if best else verdict.why_none(search)
    overrides = shlex.join(verdict.overrides_of(best)) if best else None
    table = verdict.candidates_table(search)
    choice = Choice(trials.model, best is not None, why, overrides, search.limits, table, notes)
    command = _command(invocation(arguments), ["choose", *["--exhaustive"] * search.is_exhaustive])
    report = SweepReport(command, [], entries, choice=choice)
    _write(_tried(report, [(trial.workspace, trial.build) for trial in tried], arguments), arguments, console)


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


def _tried(
    report: "SweepReport", builds: Sequence[tuple[Workspace, SweepBuild]], arguments: argparse.Namespace
) -> "SweepReport":
    """Add the speeds and answers that a page shows. Only builds whose loss is known are run for it."""
    from pipeline.building.trying import answers, prompts_for, speed_of
    from pipeline.figures import Loss, Speed

    entries = list(report.entries)
    compared = [at for at, entry in enumerate(entries) if entry.build.ok and Loss.of(entry.build)]
    compared = [at for at in compared if builds[at][1].request.use.generates]
    if not compared or not _has_page(arguments):
        return report
    prompts = prompts_for(builds[compared[0]][1].request, arguments.report_prompt)
    for at in compared:
        entry, (workspace, build) = entries[at], builds[at]
        try:
            if not report.choice:
                bench = entry.bench
                speed = Speed.of(bench.measurements[0], bench.runner) if bench else None
                entry = replace(entry, speed=speed or speed_of(workspace, build))
            entry = replace(entry, answers=answers(workspace, build, prompts))
        except BuildError as error:
            notes = [*entry.build.notes, f"It was not run for this report. {error}"]
            entry = replace(entry, build=replace(entry.build, notes=notes))
        entries[at] = entry
    return replace(report, entries=entries, prompts=[prompt.shown for prompt in prompts])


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


def _entry(
    name: str, workspace: Workspace, build: SweepBuild, done: Build, bench: "Bench | None" = None
) -> "ReportedBuild":
    from pipeline.building.trying import weights_size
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
                size = weights_size(workspace, build)
                if not sizing:  # The export knows better than the estimate, above all after calibration.
                    memory = memory[0] * size // compiled_weight_bytes(request), memory[1]
    return ReportedBuild(
        name or done.model or "The build", settings, done, memory, bench, size, sizing, is_uncompiled
    )


def _command(asked: Invocation, first: list[str]) -> str:
    words = first + ["-m"] * asked.multirun
    for flag, value in {
        "--config-dir": asked.config_dir,
        "--config-name": asked.config_name,
    }.items():
        words += [flag, str(value)] if value else []
    return shlex.join(["python", "-m", "pipeline", *words, *map(redact, asked.overrides)])
