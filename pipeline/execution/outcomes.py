"""From the outcomes of nodes to what is told of each member: to the user, and to the cache."""

import json
from pathlib import Path
from typing import Any

from pipeline.cache.origins import Origin
from pipeline.graph.nodes import Node
from pipeline.results import Build, Result, Step
from pipeline.workspace import Member, Outcome, Workspace
from stages.errors import ValidationError
from stages.lib.ir.interface import GRAPH_FILE

REPORT = "report.json"
PROGRAM_NAMES = {"prefill": "lang_prefill", "decode": "lang_decode"}
NO_QPC = (
    "No QPC was built, because no Cloud AI SDK was found; the compiler's inputs were. To get one, build "
    "where the SDK is installed (hw.sdk_root), or `pack --out DIR` and run DIR/compile.sh there."
)


def result_of(workspace: Workspace) -> Result:
    seen: set[Node] = set()
    builds = []
    for member in workspace.members:
        builds.append(_build(workspace, member, seen))
        seen.update(member.nodes)
    return Result(builds)


def origins_of(workspace: Workspace, member: Member) -> dict[str, Origin]:
    """By key, for those of the member's nodes that are in the cache."""
    present = [node for node in member.nodes if _is_present(workspace, node)]
    programs = {str(node.task.part): str(node.place) for node in member.nodes if node.is_program}
    origins = {}
    for node in present:
        place, label = str(node.place), member.nodes[0].checkpoint.label
        if node.is_program:
            origins[node.key] = Origin(place, label, str(member.nodes[0].place), programs)
        elif node.stage.checkpoint == "all" and node.checkpoint.root.parent == workspace.store.miniatures:
            origins[node.key] = Origin(place, label, miniature=node.checkpoint.root.name)
        else:
            origins[node.key] = Origin(place, label)
    return origins


def _is_present(workspace: Workspace, node: Node) -> bool:
    return node in workspace.outcomes and workspace.outcomes[node].manifest is not None


def _build(workspace: Workspace, member: Member, seen: set[Node]) -> Build:
    steps = [_step(workspace, node, shared=node in seen) for node in member.nodes]
    reached = {step.stage for step in steps}
    steps += [Step(name, None, None, "skipped", None) for name in member.stages if name not in reached]
    programs = {
        f"{PROGRAM_NAMES.get(str(step.part), step.part)}_qpc_path": _file(step, "qpc")
        for step in steps
        if step.stage == "compile" and step.part
    }
    facts = member.request.known_facts if member.stages else None
    notes = list(facts.notes) if facts else []
    if any(step.stage == "compile" and step.path and not _file(step, "qpc") for step in steps):
        notes.append(NO_QPC)
    export = next((step for step in steps if step.stage == "export"), None)
    return Build(
        overrides=member.overrides,
        model=member.nodes[0].checkpoint.label if member.nodes else None,
        stages=steps,
        onnx_path=_file(export, GRAPH_FILE) if export else None,
        programs=programs,
        validation=_validation(member, steps),
        notes=notes,
        failure=member.failure,
    )


def _step(workspace: Workspace, node: Node, *, shared: bool) -> Step:
    outcome = workspace.outcomes.get(node, Outcome("skipped"))
    if shared and outcome.status in ("built", "fetched"):
        outcome = Outcome("cached", outcome.manifest)
    path, size = (workspace.folder(node), outcome.manifest.size) if outcome.manifest else (None, 0)
    return Step(
        node.stage.name, node.task.part, node.key, outcome.status, path, outcome.seconds, size, outcome.reason
    )


def _file(step: Step, name: str) -> Path | None:
    return step.path / name if step.path and (step.path / name).exists() else None


def _validation(member: Member, steps: list[Step]) -> dict[str, Any] | None:
    if isinstance(member.failure, ValidationError):
        return member.failure.report
    paths = [path for step in steps if step.stage == "validate" and (path := _file(step, REPORT))]
    return dict(json.loads(paths[0].read_bytes())) if paths else None
