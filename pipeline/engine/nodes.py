"""A node is one task of a stage, with the nodes that it reads. Its key is known once those have run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pipeline.engine.cache.recipes import Subject
from pipeline.engine.declaration import Input, Stage
from pipeline.engine.keys import Recipe, hash_of, plain
from pipeline.engine.outside import OutsideInput
from stages.errors import BuildError, InputError
from stages.tasks import Code, Task


@dataclass(frozen=True, eq=False)
class Node:
    stage: Stage
    task: Task
    subject: Subject
    folder: str
    """The stage's pattern, filled in."""
    code: Code
    code_recipe: Recipe
    """The digests and versions of that code."""
    outside: Mapping[str, OutsideInput]
    inputs: Mapping[str, "Node | Mapping[str, Node]"]

    @property
    def label(self) -> str:
        return f"{self.stage.name} {self.task.part}" if self.task.part else self.stage.name

    @property
    def shown_label(self) -> str:
        """Its label, or for an inner step that of the stage which it is a step of."""
        return self.label.replace(self.stage.name, self.stage.shown_as, 1)

    @cached_property
    def own_recipe(self) -> Recipe:
        """All of the recipe that does not depend on what other nodes write."""
        recipe = {"stage": self.stage.name, "part": self.task.part, "run": self.stage.run}
        outside = {name: each for given in self.outside.values() for name, each in given.digests.items()}
        return dict(plain({**recipe, "options": self.task.options, **outside, **self.code_recipe}))

    @cached_property
    def signature(self) -> str:
        """A hash of its own recipe and those of all nodes before it. Builds share nodes with equal ones."""
        inputs = {name: [node.signature for node in self.given([name])] for name in self.inputs}
        return hash_of([self.own_recipe, self.folder, inputs])

    @cached_property
    def is_private(self) -> bool:
        """Whether its artifact may hold a user's text or its tokens."""
        if self.stage.private is not None:
            return self.stage.private
        return bool(self.task.files) or any(node.is_private for node in self.given(self.inputs))

    def given(self, names: Iterable[str]) -> Iterator["Node"]:
        """Yield the nodes of these inputs."""
        for name in names:
            given = self.inputs.get(name, {})
            yield from [given] if isinstance(given, Node) else given.values()

    @cached_property
    def parent(self) -> "Node | None":
        """The node whose folder holds this one's."""
        if (name := self.stage.inside) is None:
            return None
        return _choose(self.given([name]), name, self.stage, self.task)

    @cached_property
    def prerequisites(self) -> list["Node"]:
        """Its inputs, and whatever they are of no use without. Each follows those that it needs."""
        return list(dict.fromkeys(node for given in self.given(self.inputs) for node in given._with_needs()))

    def _with_needs(self) -> Iterator["Node"]:
        for needed in filter(None, [self.parent, *self.given(self.stage.needs)]):
            yield from needed._with_needs()
        yield self

    def __hash__(self) -> int:
        return hash(self.signature)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.signature == other.signature


@dataclass(eq=False, kw_only=True)
class Goal:
    """The nodes that one build wants. A failure of any of them ends it."""

    nodes: list[Node] = field(default_factory=list)
    """Each follows those that it reads."""
    failure: BuildError | None = None
    needs_every_artifact: bool = False
    """Whether an artifact that only holds standalone ones must be present all the same."""
    borrowed: list[Node] = field(default_factory=list)
    """The nodes of the other builds that its own read."""

    @property
    def all_nodes(self) -> list[Node]:
        return [*self.borrowed, *self.nodes]


def with_inner_steps(nodes: Sequence[Node]) -> list[list[Node]]:
    """Return the nodes as users see them: a list for each stage and part, which ends with its own node."""

    def steps_of(node: Node) -> list[Node]:
        kind = node.stage.name, node.task.part
        return [step for step in nodes if (step.stage.step_of, step.task.part) == kind]

    return [[*steps_of(node), node] for node in nodes if node.stage.step_of is None]


def connect(
    stage: Stage, task: Task, earlier: Sequence[Node], companions: Mapping[str, Goal]
) -> dict[str, Node | Mapping[str, Node]]:
    """Return the task's inputs, chosen among the build's earlier nodes and those of its companions."""
    inputs: dict[str, Node | Mapping[str, Node]] = {}
    for name, source in stage.inputs.items():
        if source.of_companions:
            if companions:
                inputs[name] = {key: _of_stage(goal.nodes, source)[0] for key, goal in companions.items()}
            continue
        candidates = _of_stage(earlier, source)
        if name in task.unread or (source.optional and not candidates):
            continue
        if source.all_parts:
            inputs[name] = {str(node.task.part): node for node in candidates}
        else:
            inputs[name] = _choose(candidates, name, stage, task)
    return inputs


def _of_stage(nodes: Sequence[Node], source: Input) -> list[Node]:
    return [node for node in nodes if node.stage.name == source.stage]


def _choose(candidates: Iterable[Node], name: str, reader: Stage, task: Task) -> Node:
    source: Input = reader.inputs[name]
    parts = {node.task.part: node for node in candidates}
    for part in (task.part, *task.otherwise, *source.otherwise, None):
        if part in parts:
            return parts[part]
    raise InputError(f"stages/{reader.name} must say which part of {source.stage} it reads. Add `otherwise`.")
