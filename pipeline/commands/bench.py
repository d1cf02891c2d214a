"""Build if need be, then time a short prompt and one that fills the context."""

import argparse
from dataclasses import asdict
from functools import partial

from pipeline.cli.arguments import add_build_arguments
from pipeline.cli.building import building, heading, report_failures, summarise
from pipeline.cli.console import Console, table
from pipeline.cli.reporting import add_report_argument, write_reports
from pipeline.engine.nodes import Node
from pipeline.outcomes import result_of
from pipeline.report.content import Bench
from pipeline.report.tables import SPEED_COLUMNS, speed_row
from pipeline.workspace import SweepBuild, Workspace
from stages.lib.runtime.options import BenchOptions


def add_arguments(group: argparse._ActionsContainer) -> None:
    count = partial(group.add_argument, type=int, metavar="N")
    count("--warmup", default=BenchOptions.warmup, help="runs that are not counted; default: %(default)s")
    count("--repeats", default=BenchOptions.repeats, help="runs that are; default: %(default)s")
    count("--max-new-tokens", help="generated in each run; default: 32")
    add_report_argument(group)
    add_build_arguments(group)


def run(arguments: argparse.Namespace, console: Console) -> int:
    options = BenchOptions(arguments.warmup, arguments.repeats, arguments.max_new_tokens)

    def admit(workspace: Workspace, build: SweepBuild, missing: list[Node]) -> None:
        options.lengths(build.request.shapes.ctx_len)

    with building(arguments, console, needs="compile", runs_programs=True, admit=admit) as (workspace, built):
        summarise(workspace, built, console.aside)
        benches = {}
        for build in workspace.alive:
            with workspace.failing(build):
                benches[build] = _bench(workspace, build, options, console)
        result = result_of(workspace)
        write_reports(arguments, console, workspace, result, benches)
        document = result.to_json()
        for build, done in zip(workspace.builds, document["builds"], strict=True):
            done["bench"] = asdict(benches[build]) if build in benches else None
        console.document(document)
        return report_failures(workspace, console)


def _bench(workspace: Workspace, build: SweepBuild, options: BenchOptions, console: Console) -> Bench:
    from pipeline.programs import open_bundle
    from stages.lib.runtime.benchmark import measure

    with open_bundle(workspace.bundle(build), build.request.run_options, console.progress) as program:
        bench = Bench(program.runner, measure(program, options, console.progress))
    console.say(heading(workspace, build))
    console.say(table([SPEED_COLUMNS, *map(speed_row, bench.measurements)]))
    console.say(f"  The median of {options.repeats} runs (least to most), on {bench.runner}")
    return bench
