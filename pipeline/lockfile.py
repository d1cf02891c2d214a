"""pipeline.lock: what was asked for, the commits that it meant, and each artifact's recipe and digests."""

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from pipeline.cache.manifest import File, Manifest
from pipeline.cache.reasons import differences
from pipeline.config import files
from pipeline.config.conversion import Converter
from pipeline.config.overrides import is_for_machine
from pipeline.graph.keys import FORMAT
from pipeline.graph.nodes import Node
from pipeline.workspace import Invocation, Member, Workspace
from stages.errors import InputError, StageError
from stages.lib.settings import ModelConfig

DEFAULT_PATH = Path("pipeline.lock")
MAX_BYTES = 64 * 2**20
AGAIN = "If the change is meant, run `python -m pipeline lock` again."


@dataclass(frozen=True)
class _Artifact:
    key: str
    recipe: dict[str, Any]
    files: dict[str, File] | None
    """None where they are not reproducible, or were never here."""


@dataclass(frozen=True)
class _Contents:
    overrides: tuple[str, ...]
    multirun: bool
    config_dir: str | None
    config_name: str | None
    revisions: dict[str, str]
    """The commit of each `Owner/Name@revision`."""
    artifacts: tuple[_Artifact, ...]


class Lockfile:
    def __init__(self, path: Path, contents: _Contents) -> None:
        self._path = path
        self._contents = contents
        self._artifacts = {artifact.key: artifact for artifact in contents.artifacts}

    @classmethod
    def of(cls, workspace: Workspace, path: Path) -> Self:
        """For a workspace whose members have all been built."""
        asked = workspace.invocation
        loads = [member.nodes[0] for member in workspace.members]
        nodes = dict.fromkeys(node for member in workspace.members for node in member.nodes)
        contents = _Contents(
            overrides=tuple(override for override in asked.overrides if not is_for_machine(override)),
            multirun=asked.multirun,
            config_dir=str(asked.config_dir) if asked.config_dir else None,
            config_name=asked.config_name,
            revisions={
                _name(load.request.config.model): at for load in loads if (at := load.checkpoint.revision)
            },
            artifacts=tuple(_artifact(node, workspace.outcomes[node].manifest) for node in nodes),
        )
        return cls(path, contents)

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.exists():
            raise InputError(f"There is no {path}. Write one with `python -m pipeline lock [overrides]`.")
        text = files.read_text(path, MAX_BYTES)
        try:
            fields = json.loads(text)
            if (version := fields.pop("format")) <= FORMAT:
                return cls(path, Converter().convert(_Contents, fields))
        except (InputError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{path} is not a lock file ({error}). Write it again with `lock`.") from error
        raise InputError(f"{path} has format {version}, and this version knows {FORMAT}. Upgrade to use it.")

    def write(self) -> None:
        text = json.dumps({"format": FORMAT, **asdict(self._contents)}, indent=1)
        draft = self._path.with_name(f".{self._path.name}.{os.getpid()}")
        try:
            draft.write_text(f"{text}\n")
            draft.replace(self._path)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise StageError(f"Cannot write {self._path}: {error.strerror}.") from error

    def under(self, given: Invocation) -> Invocation:
        """The locked invocation, with what is given now on top of it."""
        locked = self._contents
        return Invocation(
            (*locked.overrides, *given.overrides),
            locked.multirun or given.multirun,
            given.config_dir or (Path(locked.config_dir) if locked.config_dir else None),
            given.config_name or locked.config_name,
        )

    def pin(self, model: ModelConfig) -> ModelConfig:
        return replace(model, revision=self._contents.revisions.get(_name(model), model.revision))

    def admit(self, member: Member) -> None:
        """Raise if the member has a node that the lock does not, and say how it differs."""
        for node in member.nodes:
            if node.key not in self._artifacts:
                kind = node.stage.name, node.task.part
                recipes = [artifact.recipe for artifact in self._artifacts.values()]
                alike = [recipe for recipe in recipes if (recipe.get("stage"), recipe.get("part")) == kind]
                found = min((differences(recipe, node.recipe) for recipe in alike), key=len, default=None)
                cause = "it has no such stage" if found is None else ", ".join(found) or "its key was edited"
                raise InputError(f"{node.label} does not match {self._path}: {cause}. {AGAIN}")

    def verify(self, node: Node, manifest: Manifest) -> None:
        locked = self._artifacts[node.key].files
        if locked is not None and (names := manifest.differing_files(locked)):
            raise StageError(
                f"{node.label} has the key in {self._path}, but other bytes in {', '.join(names)}. "
                f"`--force {node.stage.name}` builds it again. {AGAIN}"
            )


def _name(model: ModelConfig) -> str:
    return f"{model.source}@{model.revision or 'main'}"


def _artifact(node: Node, manifest: Manifest | None) -> _Artifact:
    return _Artifact(node.key, node.recipe, manifest.files if manifest and node.stage.reproducible else None)
