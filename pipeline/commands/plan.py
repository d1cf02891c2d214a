"""Show what would be built, why, and at what cost.

It downloads no weights.
"""

import argparse
from dataclasses import asdict
from functools import partial
from typing import Any

from pipeline.building.planning import Plan, PlannedStep, Planner
from pipeline.building.workspace import SweepBuild, Workspace
from pipeline.cli.arguments import add_lock_arguments
from pipeline.cli.building import heading, locked_invocation, report_failures
from pipeline.cli.console import Console, table
from pipeline.cli.reporting import add_report_argument, write_reports
from pipeline.report.sizing import MEMORY_COLUMNS, WORK_COLUMNS, memory_rows, work_rows
from pipeline.results import Build, Result, named_notes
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
            console.say(heading(workspace, build))
            console.say(_stages(plan))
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
                console.say(_stages(other))
                console.say(_estimates(other))
    for note in named_notes((workspace.swept(build), _result(build, plan)) for build, plan in pairs):
        console.say(f"Note: {note}")
    for warning in warnings:
        console.say(f"Warning: {warning}")
    write_reports(arguments, console, workspace, Result([_result(*pair) for pair in pairs]), is_plan=True)
    ok = len(workspace.alive) == len(plans)
    console.document({"ok": ok, "builds": [_entry(*pair) for pair in pairs], "warnings": warnings})
    return report_failures(workspace, console)


def _stages(plan: Plan) -> str:
    rows = [_row(step, _largest(plan)) for step in plan.stages]
    return table([["stage", "status", "key", "disk", "memory", ""], *rows], right=(3, 4))


def _largest(plan: Plan) -> int:
    return max(plan.disk_bytes, plan.memory_bytes, plan.device_weights_bytes, plan.device_state_bytes)


def _row(step: PlannedStep, largest: int) -> list[str]:
    sizes = [format_size(size, largest) if size else "" for size in (step.disk_bytes, step.memory_bytes)]
    return [f"{step.stage} {step.part or ''}", step.status, step.key or "", *sizes, step.reason or ""]


def _estimates(plan: Plan) -> str:
    size = partial(format_size, beside=_largest(plan))
    room = f"{plan.token_capacity:,} tokens fit at once"
    if not plan.token_capacity:
        room = "Not even one whole request fits here. Lower ctx_len, or raise hw.state_memory."
    return (
        f"To build, about: {size(plan.download_bytes)} to download, {size(plan.disk_bytes)} "
        f"of disk, {size(plan.memory_bytes)} of memory\n"
        f"To run, about: {size(plan.device_weights_bytes)} of weights and "
        f"{size(plan.device_state_bytes)} of state in the device's memory\n{room}"
    )


def _totals(plan: Plan) -> str:
    cards = f", on {plan.cards} card{'s' * (plan.cards > 1)}" if plan.cards else ""
    return f"{plan.devices} device{'s' * (plan.devices > 1)}{cards}"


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
