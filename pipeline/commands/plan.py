"""Show what would be built, why, and at what cost. Downloads no weights."""

import argparse
from dataclasses import asdict
from typing import Any

from pipeline.building.planning import Plan, PlannedStep, Planner
from pipeline.building.workspace import SweepBuild, Workspace
from pipeline.cli.arguments import add_lock_arguments
from pipeline.cli.building import heading, locked_invocation, report_failures
from pipeline.cli.console import Console, table
from pipeline.cli.reporting import add_report_argument, write_reports
from pipeline.report.sizing import MEMORY_COLUMNS, WORK_COLUMNS, memory_rows, work_rows
from pipeline.results import Build, Result
from stages.lib.sizes import format_size

SWEEPS = True


def add_arguments(group: argparse._ActionsContainer) -> None:
    add_report_argument(group)
    add_lock_arguments(group)


def run(arguments: argparse.Namespace, console: Console) -> int:
    asked, lockfile = locked_invocation(arguments)
    with Workspace(asked, console.progress) as workspace:
        plans, warnings = Planner(workspace, lockfile).plan()
    pairs = list(zip(workspace.builds, plans, strict=True))
    for build, plan in pairs:
        if len(plan.stages) > 1 or not build.failure:
            header = ["stage", "status", "key", "disk", "memory", ""]
            console.say(heading(workspace, build))
            console.say(table([header, *map(_row, plan.stages)], right=(3, 4)))
            console.say(_estimates(plan))
            if rows := [row for sizing in plan.sizing for row in memory_rows(sizing)]:
                console.say("Calculated for each device, not measured:")
                console.say(table([MEMORY_COLUMNS, *rows], right=range(1, 7)))
                console.say(f"With each program on devices of its own: {_totals(plan)}")
            if rows := [row for sizing in plan.sizing for row in work_rows(sizing)]:
                console.say(
                    "Calculated for one run, not measured. A range is from a full context to an empty one:"
                )
                console.say(table([WORK_COLUMNS, *rows], right=range(1, 5)))
            for name, other in plan.companions.items():
                console.say(f"Its companion {name}:")
                console.say(table([header, *map(_row, other.stages)], right=(3, 4)))
                console.say(_estimates(other))
    for note in dict.fromkeys(note for plan in plans for note in plan.notes):
        console.say(f"Note: {note}")
    for warning in warnings:
        console.say(f"Warning: {warning}")
    write_reports(arguments, console, workspace, Result([_result(*pair) for pair in pairs]), is_plan=True)
    ok = len(workspace.alive) == len(plans)
    console.document({"ok": ok, "builds": [_entry(*pair) for pair in pairs], "warnings": warnings})
    return report_failures(workspace, console)


def _row(step: PlannedStep) -> list[str]:
    sizes = [format_size(size) if size else "" for size in (step.disk_bytes, step.memory_bytes)]
    return [f"{step.stage} {step.part or ''}", step.status, step.key or "", *sizes, step.reason or ""]


def _estimates(plan: Plan) -> str:
    room = f"{plan.token_capacity:,} tokens fit at once"
    if not plan.token_capacity:
        room = "Not even one whole request fits here. Lower ctx_len, or raise hw.state_memory."
    return (
        f"To build, about: {format_size(plan.download_bytes)} to download, {format_size(plan.disk_bytes)} "
        f"of disk, {format_size(plan.memory_bytes)} of memory\n"
        f"To run, about: {format_size(plan.device_weights_bytes)} of weights and "
        f"{format_size(plan.device_state_bytes)} of state in the device's memory\n{room}"
    )


def _totals(plan: Plan) -> str:
    return f"{plan.devices} device{'s' * (plan.devices > 1)}, on {plan.cards} card{'s' * (plan.cards > 1)}"


def _result(build: SweepBuild, plan: Plan) -> Build:
    model = build.checkpoint.label if build.checkpoint else None
    return Build(build.overrides, model, notes=plan.notes, failure=build.failure)


def _entry(build: SweepBuild, plan: Plan) -> dict[str, Any]:
    return {
        "overrides": build.overrides,
        "ok": build.failure is None,
        "error": build.failure and str(build.failure),
        **asdict(plan),
        "disk_bytes": plan.disk_bytes,
        "memory_bytes": plan.memory_bytes,
    }
