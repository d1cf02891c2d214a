"""A lock file holds what was asked for, the commits that it meant, and each artifact's recipe and bytes."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pipeline.building.workspace import Invocation, SweepBuild, Workspace
from pipeline.command_name import command_name
from pipeline.config import files
from pipeline.config.overrides import is_for_machine
from pipeline.config.stages import COMPILE
from pipeline.engine.actions import Action
from pipeline.engine.atomic import replace_file
from pipeline.engine.cache.manifest import Manifest
from pipeline.engine.keys import FORMAT, Recipe
from pipeline.engine.nodes import Node
from pipeline.engine.reasons import differences
from pipeline.results import LOCK_FILE
from stages.errors import InputError, StageError
from stages.records import NewerFormatError, Record, RecordError

MAX_BYTES = 64 * 2**20


@dataclass(frozen=True)
class _Artifact:
    key: str
    recipe: Recipe
    """The part of the recipe that does not depend on other artifacts."""
    signature: str | None
    """The node's signature. Format 1 has none, and so matches no node."""
    manifest: Manifest | None
    """It is None where the stage's bytes are not pinned."""


@dataclass(frozen=True)
class _Contents(Record):
    FORMAT = FORMAT

    overrides: tuple[str, ...]
    multirun: bool
    config_dir: str | None
    config_name: str | None
    revisions: dict[str, str]
    """The commit of each `Owner/Name@revision`."""
    artifacts: tuple[_Artifact, ...]

    @classmethod
    def upgrade(cls, fields: dict[str, Any], format: int) -> dict[str, Any]:
        return fields | {
            "artifacts": [
                {"key": each["key"], "recipe": each["recipe"], "signature": None, "manifest": None}
                for each in fields["artifacts"]
            ]
        }


class Lockfile:
    def __init__(self, path: Path, contents: _Contents) -> None:
        self._path = path
        self._contents = contents
        self._signatures = {artifact.signature for artifact in contents.artifacts}
        self._is_format_1 = None in self._signatures
        self.pins = {artifact.key: artifact.manifest for artifact in contents.artifacts if artifact.manifest}
        """The bytes that each key must give."""
        self.commits = contents.revisions

    @classmethod
    def of(cls, workspace: Workspace, path: Path) -> Self:
        """Describe a workspace whose builds have all succeeded."""
        asked = workspace.invocation
        nodes = dict.fromkeys(node for build in workspace.builds for node in build.all_nodes)
        contents = _Contents(
            overrides=tuple(override for override in asked.overrides if not is_for_machine(override)),
            multirun=asked.multirun,
            config_dir=str(asked.config_dir) if asked.config_dir else None,
            config_name=asked.config_name,
            revisions={
                reference: commit
                for build in workspace.builds
                for each in (build, *build.companions.values())
                for checkpoint in filter(None, (each.checkpoint, *each.adapters.values()))
                for reference, commit in checkpoint.commits.items()
            },
            artifacts=tuple(_artifact(workspace, node) for node in nodes),
        )
        return cls(path, contents)

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.exists():
            raise InputError(f"There is no {path}. Write one with `{command_name()} lock [overrides]`.")
        try:
            return cls(path, _Contents.parse(files.read_text(path, MAX_BYTES)))
        except NewerFormatError as error:
            raise InputError(f"Cannot read {path}: {error}. Upgrade to use it.") from error
        except RecordError as error:
            raise InputError(f"{path} is not a lock file ({error}). Write it again with `lock`.") from error

    def write(self) -> None:
        try:
            replace_file(self._path, self._contents.encode())
        except OSError as error:
            raise StageError(f"Cannot write {self._path}: {error.strerror}.") from error

    def under(self, given: Invocation) -> Invocation:
        """Return the locked invocation, with what is given now on top of it."""
        locked = self._contents
        return Invocation(
            (*locked.overrides, *given.overrides),
            locked.multirun or given.multirun,
            given.config_dir or (Path(locked.config_dir) if locked.config_dir else None),
            given.config_name or locked.config_name,
        )

    def admit(self, build: SweepBuild) -> None:
        """Raise if the build has a node that the lock does not, and say how it differs."""
        unlocked = [node for node in build.nodes if node.signature not in self._signatures]
        if any(map(self._has_other_source, unlocked)):
            self._refuse_other_source(build, unlocked)
        elif unlocked:
            node = unlocked[0]
            cause = ", ".join(self._differences(node)) or "no locked build has these settings together"
            raise InputError(f"{node.shown_label} does not match {self._path}: {cause}. {_again()}")

    def verify(self, action: Action, manifest: Manifest) -> None:
        pinned = self.pins.get(action.key)
        if pinned and (names := manifest.differing_files(pinned.files)):
            raise StageError(
                f"{action.node.shown_label} has the key in {self._path}, but other bytes in "
                f"{', '.join(names)}. `--force {action.node.stage.shown_as}` builds it again. {_again()}"
            )

    def _locked(self, node: Node) -> list[_Artifact]:
        """Return the locked artifacts of the node's stage and part. Format 1 had no steps within a stage."""
        stage = node.stage.shown_as if self._is_format_1 else node.stage.name
        own = stage, node.task.part
        return [x for x in self._contents.artifacts if (x.recipe.get("stage"), x.recipe.get("part")) == own]

    def _has_other_source(self, node: Node) -> bool:
        sources = [artifact.recipe.get("sources") for artifact in self._locked(node)]
        return self._is_format_1 or (bool(sources) and node.own_recipe.get("sources") not in sources)

    def _differences(self, node: Node) -> list[str]:
        """Compare the node with the nearest of the locked recipes of its stage."""
        pairs = [(artifact.recipe, node.own_recipe) for artifact in self._locked(node)]
        found = (differences(*(_comparable(*pair) if self._is_format_1 else pair), {}) for pair in pairs)
        return min(found, key=len, default=["it has no such stage"])

    def _refuse_other_source(self, build: SweepBuild, unlocked: list[Node]) -> None:
        """Name every difference, since one in our source would hide the others. Load runs first for that."""
        if build.request.known_facts is None and len(build.stages) > 1:
            return
        unknown = (COMPILE, f"{COMPILE}_vendor") if self._is_format_1 else ()
        found = {node: self._differences(node) for node in unlocked if node.stage.name not in unknown}
        lines = dict.fromkeys(f"  {node.shown_label}: {', '.join(own)}" for node, own in found.items() if own)
        raise InputError(
            "\n".join(
                [
                    f"The build does not match {self._path}, which was written with other source code:",
                    *lines,
                    f"If that is all meant, lock it again with `{self._relock_command(build)}`.",
                ]
            )
        )

    def _relock_command(self, build: SweepBuild) -> str:
        locked = self._contents
        commits = list(locked.revisions.values())
        words = ["python", "-m", "pipeline", "lock", *["-m"] * locked.multirun, *locked.overrides]
        if build.checkpoint and commits == [build.checkpoint.parts[0].revision]:
            words.append(f"model.revision={commits[0]}")
        for flag, value in {"--config-dir": locked.config_dir, "--config-name": locked.config_name}.items():
            words += [flag, value] if value else []
        return shlex.join(words + ([] if self._path == LOCK_FILE else ["--lock-file", str(self._path)]))


def _comparable(old: Recipe, new: Recipe) -> tuple[Recipe, Recipe]:
    """Leave out of a recipe of format 1, and of one of today, whatever only one of them can have."""
    sections = ("options", "files", "weights", "tools", "sources")
    one, other = ({name: recipe.get(name) or {} for name in sections} for recipe in (old, new))
    for name in ("options", "tools"):
        one[name], other[name] = _in_both(one[name], other[name]), _in_both(other[name], one[name])
    return one, other


def _in_both(tree: Any, other: Any) -> Any:
    if not (isinstance(tree, dict) and isinstance(other, dict)):
        return None if isinstance(tree, dict) or isinstance(other, dict) else tree
    return {name: _in_both(tree[name], other[name]) for name in tree if name in other}


def _artifact(workspace: Workspace, node: Node) -> _Artifact:
    manifest = workspace.outcome(node).manifest if node.stage.is_pinned else None
    return _Artifact(workspace.actions[node].key, node.own_recipe, node.signature, manifest)


def _again() -> str:
    return f"If the change is meant, run `{command_name()} lock` again."
