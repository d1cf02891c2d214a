"""The outcomes of a build's nodes become the result that the user sees."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from pipeline.building.stage_reports import VALIDATION, reports_of
from pipeline.building.workspace import SweepBuild, Workspace
from pipeline.engine.actions import Action, Outcome
from pipeline.engine.declaration import shown_names
from pipeline.engine.nodes import Node, with_inner_steps
from pipeline.results import Build, Result, Step
from stages.lib.ir.interface import GRAPH_FILE
from stages.lib.ir.program_spec import ProgramNotes
from stages.lib.runtime.bundle import BINARY_FOLDER

PRECEDENCE = ("failed", "built", "fetched", "cached")
"""A stage is shown with the first of these that it or one of its inner steps has."""


def result_of(workspace: Workspace) -> Result:
    seen: set[Action] = set()
    results = []
    for build in workspace.builds:
        results.append(_result(workspace, build, seen))
        seen.update(filter(None, map(workspace.actions.get, build.all_nodes)))
    return Result(results)


def _result(workspace: Workspace, build: SweepBuild, seen: set[Action]) -> Build:
    """`seen` has the actions of earlier builds, which are the ones said to have done that work."""
    steps = [_step(workspace, nodes, seen) for nodes in with_inner_steps(build.nodes)]
    if build.failure and len(build.nodes) <= 1:
        unreached = shown_names(build.stages)[len(build.nodes) :]
        steps += [
            Step(name, None, None, "skipped", None) for name in unreached if not build.stages[name].on_request
        ]
    linked = {node.stage.name for node in build.programs}
    compiled = [step for step in steps if step.stage in linked and step.part]
    names = {part.name: part.full_name for part in build.request.parts} if compiled else {}
    programs = {f"{names[str(step.part)]}_qpc_path": _file(step, BINARY_FOLDER) for step in compiled}
    facts = build.request.known_facts if build.stages else None
    notes = list(facts.notes) if facts else []
    if any(step.path for step in compiled):
        notes += build.request.form_notes
    exports = [step for step in steps if step.stage == "export"]
    noted = (step.path for step in (*exports, *compiled) if step.path and _file(step, ProgramNotes.FILE))
    notes += dict.fromkeys(note for folder in noted for note in ProgramNotes.read(folder).notes)
    if any(step.path and not _file(step, BINARY_FOLDER) for step in compiled):
        notes += filter(None, [build.request.target.uncompiled_note])
    if any(step.path for step in compiled):
        notes += filter(None, [build.request.kernels.note])
    export = next(iter(exports), None)
    reports, provenance = reports_of(workspace, build), build.provenance
    if provenance and not build.failure:
        notes += provenance.objections
    return Build(
        overrides=build.overrides,
        model=build.checkpoint.label if build.checkpoint else None,
        stages=steps,
        onnx_path=_file(export, GRAPH_FILE) if export else None,
        programs=programs,
        validation=reports.pop(VALIDATION, None),
        notes=notes,
        failure=build.failure,
        reports=reports,
        provenance=asdict(provenance) if provenance else None,
        companions={name: _result(workspace, other, seen) for name, other in build.companions.items()},
    )


def _step(workspace: Workspace, nodes: Sequence[Node], seen: set[Action]) -> Step:
    outcomes = []
    for node in nodes:
        outcome = workspace.outcome(node)
        is_shared = workspace.actions.get(node) in seen and outcome.status in ("built", "fetched")
        outcomes.append(Outcome("cached", outcome.manifest) if is_shared else outcome)
    node, own, action = nodes[-1], outcomes[-1], workspace.actions.get(nodes[-1])
    statuses = {outcome.status for outcome in outcomes}
    is_reached = own.status != "skipped" or "failed" in statuses
    return Step(
        stage=node.stage.name,
        part=node.task.part,
        key=action.key if action else None,
        status=min(statuses - {"skipped"}, key=PRECEDENCE.index) if is_reached else "skipped",
        path=workspace.folder(node) if own.artifact else None,
        seconds=sum(outcome.seconds for outcome in outcomes),
        size=own.artifact.size if own.artifact else 0,
        reason=next((outcome.reason for outcome in outcomes if outcome.reason), None),
        digest=own.manifest.digest if own.manifest else None,
    )


def _file(step: Step, name: str) -> Path | None:
    return step.path / name if step.path and (step.path / name).exists() else None
