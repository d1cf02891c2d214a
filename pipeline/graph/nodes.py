"""A node is one run of a stage, with its key, its place in the cache and the nodes that it reads."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from pipeline.cache.manifest import Manifest
from pipeline.graph.code import Code
from pipeline.graph.declaration import LOAD, Input, Stage, function
from pipeline.graph.keys import Recipe, key_of, plain
from pipeline.graph.tasks import Task
from stages.errors import InputError
from stages.lib.models.checkpoints.opening import Checkpoint
from stages.lib.request import Request


@dataclass(frozen=True, eq=False)
class Node:
    stage: Stage
    task: Task
    request: Request
    checkpoint: Checkpoint
    recipe: Recipe
    key: str
    place: PurePosixPath
    """Relative to the cache root."""
    inputs: Mapping[str, "Node | Mapping[str, Node]"] = field(default_factory=dict)
    parent: "Node | None" = None
    """The node whose folder holds this one's."""

    @property
    def label(self) -> str:
        return f"{self.stage.name} {self.task.part}" if self.task.part else self.stage.name

    @property
    def is_program(self) -> bool:
        return self.stage.name == "compile"

    @property
    def needs(self) -> list["Node"]:
        """Its inputs and the folders around them: all that must exist for it to run."""
        direct = [node for given in self.inputs.values() for node in _each(given)]
        return list({node.place: node for start in direct for node in start.lineage}.values())

    @property
    def lineage(self) -> list["Node"]:
        """From the outermost folder to its own."""
        return [*self.parent.lineage, self] if self.parent else [self]

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.key == other.key and self.place == other.place


def load_node(stage: Stage, request: Request, checkpoint: Checkpoint, code: Code) -> Node:
    (task,) = function(stage.tasks)(request)
    return _node(stage, task, request, checkpoint, code, {}, {}, None)


def later_nodes(
    stages: Mapping[str, Stage], request: Request, load: Node, loaded: Manifest, code: Code
) -> list[Node]:
    """The nodes that follow load, each after those that it reads."""
    nodes = [load]
    for stage, task in later_tasks(stages, request):
        inputs: dict[str, Node | Mapping[str, Node]] = {}
        counted: dict[str, Any] = {}
        for name, source in stage.inputs.items():
            if source.all_parts:
                parts = {str(node.task.part): node for node in nodes if node.stage.name == source.stage}
                inputs[name], counted[name] = parts, {part: node.key for part, node in parts.items()}
            else:
                inputs[name] = node = _choose(nodes, source, task, stage)
                counted[name] = _contents(loaded, source.files) if source.files else node.key
        parent = _choose(nodes, stage.inputs[stage.inside], task, stage) if stage.inside else None
        nodes.append(_node(stage, task, request, load.checkpoint, code, inputs, counted, parent))
    return nodes[1:]


def later_tasks(stages: Mapping[str, Stage], request: Request) -> Iterator[tuple[Stage, Task]]:
    for stage in stages.values():
        if stage.name != LOAD:
            yield from ((stage, task) for task in function(stage.tasks)(request))


def _node(
    stage: Stage,
    task: Task,
    request: Request,
    checkpoint: Checkpoint,
    code: Code,
    inputs: Mapping[str, Node | Mapping[str, Node]],
    counted: Mapping[str, Any],
    parent: Node | None,
) -> Node:
    recipe = {
        "stage": stage.name,
        "part": task.part,
        "run": stage.run,
        "options": task.options,
        "inputs": counted,
        "files": checkpoint.files if stage.checkpoint == "all" else {},
        "weights": checkpoint.weights if stage.checkpoint != "none" else {},
        "tools": code.tools(stage),
        "sources": code.sources(stage, request.target_name),
    }
    key = key_of(recipe)
    name = f"{_folder(stage, task, request)}-{key}"
    place = parent.place / name if parent else PurePosixPath(name)
    return Node(stage, task, request, checkpoint, plain(recipe), key, place, inputs, parent)


def _folder(stage: Stage, task: Task, request: Request) -> str:
    pattern = stage.folder[str(task.part)] if isinstance(stage.folder, dict) else stage.folder
    facts = request.known_facts
    names = {"architecture": facts.architecture, "family": facts.family} if facts else {}
    return pattern.format(stage=stage.name, **{key: _safe(name) for key, name in names.items()})


def _safe(name: str) -> str:
    """The checkpoint's author chose this name. A leading underscore marks the cache's own folders."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name).lstrip("_")[:100] or "Model"


def _choose(nodes: Sequence[Node], source: Input, task: Task, reader: Stage) -> Node:
    parts = {node.task.part: node for node in nodes if node.stage.name == source.stage}
    for part in (task.part, *source.otherwise, None):
        if part in parts:
            return parts[part]
    raise InputError(f"stages/{reader.name} must say which part of {source.stage} it reads. Add `otherwise`.")


def _contents(manifest: Manifest, names: tuple[str, ...]) -> dict[str, str]:
    folders = tuple(name for name in names if name.endswith("/"))
    return {
        name: file.sha256
        for name, file in manifest.files.items()
        if name in names or name.startswith(folders)
    }


def _each(given: Node | Mapping[str, Node]) -> list[Node]:
    return [given] if isinstance(given, Node) else list(given.values())
