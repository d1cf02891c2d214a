"""Measure the time to the first token, and the tokens per second.

It times a short prompt, and one that fills the context. It builds if need be, or opens `--program`.
"""

import argparse
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING

from pipeline.building.outcomes import result_of
from pipeline.building.recording import stored_program
from pipeline.building.workspace import SweepBuild, Workspace
from pipeline.cli.building import building, heading, report_failures, summarise
from pipeline.cli.console import Console, table
from pipeline.cli.opening import add_program_arguments, generating, may_run, open_stored
from pipeline.cli.reporting import (
    add_prompt_argument,
    add_report_argument,
    check_prompts,
    write_program_reports,
    write_reports,
)
from pipeline.engine.nodes import Node
from pipeline.report.content import Bench
from pipeline.report.tables import SPEED_COLUMNS, speed_row
from stages.lib.runtime.options import BenchOptions

if TYPE_CHECKING:
    from stages.lib.runtime.program import Program

SWEEPS = True


def add_arguments(group: argparse._ActionsContainer) -> None:
    count = partial(group.add_argument, type=int, metavar="N")
    count("--warmup", default=BenchOptions.warmup, help="Run each prompt this many times before it is timed.")
    count(
        "--repeats",
        default=BenchOptions.repeats,
        help="Time this many runs, and give their median, minimum and maximum.",
    )
    count(
        "--max-new-tokens",
        help="Generate this many tokens in each run, 2 or more. Without the flag, it is 32.",
    )
    add_report_argument(group)
    add_prompt_argument(group)
    add_program_arguments(group)


def run(arguments: argparse.Namespace, console: Console) -> int:
    check_prompts(arguments)
    options = BenchOptions(arguments.warmup, arguments.repeats, arguments.max_new_tokens)
    if arguments.program:
        return _run_given(arguments, options, console)

    def admit(workspace: Workspace, build: SweepBuild, missing: list[Node]) -> None:
        options.lengths(build.request.shapes.ctx_len)

    builds = building(arguments, console, needs="compile", runs_programs=True, admit=generating(admit))
    with builds as (workspace, built):
        summarise(workspace, built, console.aside)
        benches = {}
        for build in (build for build in workspace.builds if may_run(build, arguments)):
            build.failure = None
            with workspace.failing(build):
                stored, where = stored_program(workspace, build), build.request.run_options
                with open_stored(stored, where, arguments, console) as program:
                    benches[build] = _bench(program, heading(workspace, build), options, console)
        result = result_of(workspace)
        write_reports(arguments, console, workspace, result, benches)
        document = result.to_json()
        for build, done in zip(workspace.builds, document["builds"], strict=True):
            done["bench"] = asdict(benches[build]) if build in benches else None
        console.document(document)
        return report_failures(workspace, console)


def _run_given(arguments: argparse.Namespace, options: BenchOptions, console: Console) -> int:
    from pipeline.cli.given_program import given_program

    with given_program(arguments, console) as given:
        with open_stored(given.stored, given.run_options, arguments, console) as program:
            bench = _bench(program, given.heading, options, console)
        done = replace(given.as_build(), notes=list(program.notes))
        write_program_reports(arguments, console, given, done, bench)
    for note in done.notes:
        console.aside(f"Note: {note}")
    console.document({"ok": True, "builds": [done.to_json() | {"bench": asdict(bench)}]})
    return 0


def _bench(program: "Program", title: str, options: BenchOptions, console: Console) -> Bench:
    from stages.lib.runtime.benchmark import measure

    bench = Bench(program.runner, measure(program, options, console.progress))
    console.say(title)
    console.say(table([SPEED_COLUMNS, *map(speed_row, bench.measurements)]))
    console.say(f"  The median of {options.repeats} runs (least to most), on {bench.runner}")
    if any(measurement.accepted_tokens for measurement in bench.measurements):
        console.say(
            "  The prompts are random tokens, whose answers may be easier to guess than real ones. "
            "speculation.method=off times plain decoding."
        )
    return bench
