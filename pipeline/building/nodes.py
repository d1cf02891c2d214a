"""A build's config and checkpoint become the engine's nodes, one for each task of each stage."""

import re
from dataclasses import replace
from pathlib import Path

from pipeline.building.checkpoints import CheckpointInput
from pipeline.building.workspace import SweepBuild, Workspace
from pipeline.config.stages import LOAD, DeclaredStage
from pipeline.engine.cache.recipes import Subject
from pipeline.engine.code import CodeReader
from pipeline.engine.nodes import Node, connect
from pipeline.engine.outside import OutsideFiles, OutsideInput, OutsideRevisions
from stages.errors import InputError
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.facts import ModelFacts
from stages.lib.request import Request
from stages.tasks import Code, Task


def add_load(workspace: Workspace, build: SweepBuild, checkpoint: Checkpoint) -> None:
    build.checkpoint = checkpoint
    stage = build.stages[LOAD]
    (task,) = stage.resolve("tasks")(build.request)
    build.nodes = [_node(workspace, build, stage, task, [])]


def add_facts(build: SweepBuild, facts: ModelFacts, folder: Path | None) -> None:
    """Give the build what load found, which settles the options of all later stages."""
    build.request = replace(build.request, known_facts=facts, model_folder=folder)
    build.request.check()


def add_later(workspace: Workspace, build: SweepBuild) -> None:
    """Add the nodes that follow load. The build's companions must have theirs already."""
    build.borrowed = [node for other in build.companions.values() for node in other.nodes]
    nodes = build.nodes.copy()
    for stage in build.stages.values():
        for task in stage.resolve("tasks")(build.request) if stage.name != LOAD else ():
            nodes.append(_node(workspace, build, stage, task, nodes))
    build.nodes = nodes


def _node(
    workspace: Workspace, build: SweepBuild, stage: DeclaredStage, task: Task, earlier: list[Node]
) -> Node:
    checkpoint, store = build.checkpoint, workspace.store
    assert checkpoint is not None
    outside: dict[str, OutsideInput] = {}
    model, part = build.request.config.model, str(task.part)
    if stage.checkpoint == "adapter":
        outside["checkpoint"] = CheckpointInput(build.adapters[part], model.with_adapter(part), True)
    elif stage.checkpoint != "none":
        outside["checkpoint"] = CheckpointInput(checkpoint, model, stage.checkpoint == "all")
    if task.files is not None:
        outside["files"] = OutsideFiles.open(task.files, store)
    if task.revisions is not None:
        outside["revisions"] = OutsideRevisions(workspace.revisions(task.revisions))
    name = model.source or checkpoint.label
    is_generated = stage.name == LOAD and checkpoint.root.parent == store.generated
    code = _code(stage, workspace.code) | task.code
    return Node(
        stage,
        task,
        Subject(name, checkpoint.label, checkpoint.root.name if is_generated else None),
        _folder(stage, task, build.request),
        code,
        workspace.code.recipe(code),
        outside,
        connect(stage, task, earlier, build.companions),
    )


def _code(stage: DeclaredStage, reader: CodeReader) -> Code:
    if reader.locate(module := stage.run.partition(":")[0]) is None:
        raise InputError(f"stages/{stage.name} runs {module}, which Python cannot find. Check PYTHONPATH.")
    for name in stage.imports:
        if reader.locate(name.removesuffix(".*")) is None:
            raise InputError(
                f"stages/{stage.name}.imports has {name}, which Python cannot find. "
                "Give a module's full name, or `package.*`."
            )
    return Code((module, *stage.imports) if stage.counts_source else (), stage.tools)


def _folder(stage: DeclaredStage, task: Task, request: Request) -> str:
    pattern = stage.folder[str(task.part)] if isinstance(stage.folder, dict) else stage.folder
    facts = request.known_facts
    names = {"architecture": facts.architecture, "family": facts.family} if facts else {}
    if facts and (graph := next((each for each in request.graphs if each.name == task.part), None)):
        names["wrapper"] = graph.wrapper_name
    return pattern.format(stage=stage.name, **{key: _safe(name) for key, name in names.items()})


def _safe(name: str) -> str:
    """The checkpoint's author chose this name, and a leading underscore marks the cache's own folders."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name).lstrip("_")[:100] or "Model"
