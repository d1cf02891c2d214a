"""An action is a node whose inputs' contents are known, so that it has a recipe and a key."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

from pipeline.engine.cache.manifest import Manifest
from pipeline.engine.cache.recipes import RecipeRecord
from pipeline.engine.keys import Recipe, hash_of
from pipeline.engine.nodes import Node
from stages.errors import BuildError

Status = Literal["built", "cached", "fetched", "failed", "skipped"]


@dataclass(frozen=True, eq=False)
class Action:
    node: Node
    artifacts: Mapping[Node, Manifest]
    """The artifact of each of the node's prerequisites."""

    @classmethod
    def of(cls, node: Node, known: Mapping[Node, Manifest]) -> Self:
        return cls(node, {needed: known[needed] for needed in node.prerequisites})

    @property
    def label(self) -> str:
        return self.node.label

    @property
    def folder(self) -> str:
        """The path of its artifact in the cache, before `-<digest>`."""
        parent = self.node.parent
        return f"{self.artifacts[parent].path}/{self.node.folder}" if parent else self.node.folder

    @property
    def needs(self) -> tuple[str, ...]:
        """The paths of the artifacts that its own is of no use without, apart from its parent."""
        return tuple(sorted({self.artifacts[node].path for node in self.node.given(self.node.stage.needs)}))

    @property
    def extended(self) -> list[Manifest]:
        """The artifacts whose files its own begins with."""
        nodes = self.node.given(self.node.stage.extends)
        return [self.artifacts[node] for node in nodes if node.task.part == self.node.task.part]

    @cached_property
    def recipe(self) -> Recipe:
        inputs: dict[str, Any] = {}
        for name, given in self.node.inputs.items():
            if isinstance(given, Node):
                inputs[name] = self._counted(name, given)
            else:
                inputs[name] = {part: self._counted(name, node) for part, node in given.items()}
        return self.node.own_recipe | {"inputs": inputs, "folder": self.folder, "needs": list(self.needs)}

    @cached_property
    def key(self) -> str:
        return hash_of(self.recipe)

    def record(self, manifest: Manifest) -> RecipeRecord:
        return RecipeRecord(self.key, self.recipe, manifest, self.node.subject)

    def _counted(self, name: str, node: Node) -> str | dict[str, str]:
        """Return the input's digest, or the digests of just those files of it that are read."""
        artifact = self.artifacts[node]
        if not (read := self.node.task.reads.get(name, self.node.stage.inputs[name].files)):
            return artifact.digest
        starts = tuple(each.removesuffix("*") for each in read if each.endswith(("/", "*")))
        files = artifact.files.items()
        return {path: file.sha256 for path, file in files if path in read or path.startswith(starts)}

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Action) and self.key == other.key


@dataclass(frozen=True)
class Outcome:
    """Says what became of an action."""

    status: Status
    manifest: Manifest | None = None
    """With `skipped`, it is that of an artifact which is known, but was not needed here."""
    seconds: float = 0.0
    reason: str | None = None
    failure: BuildError | None = None

    @property
    def artifact(self) -> Manifest | None:
        """The manifest, if its artifact is in the cache."""
        return None if self.status == "skipped" else self.manifest
