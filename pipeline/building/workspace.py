"""A workspace is all that one invocation works with: its builds, the stage graph and the caches."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Self

from pipeline.command_name import command_name
from pipeline.config.composition import Composer
from pipeline.config.limits import SECTION
from pipeline.config.overrides import Setting
from pipeline.config.stages import ATTACH, COMPILE, PREFIXES, DeclaredStage
from pipeline.engine.actions import Action, Outcome
from pipeline.engine.cache.remote import Remote, RemoteSettings
from pipeline.engine.cache.remote_files import redact
from pipeline.engine.cache.store import Store
from pipeline.engine.code import CodeReader
from pipeline.engine.declaration import up_to
from pipeline.engine.nodes import Goal, Node
from pipeline.programs.provenance import Provenance
from stages.errors import BuildError, InputError
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.request import Request
from stages.lib.runtime.bundle import Bundle, PartFiles
from stages.lib.settings import CacheConfig
from stages.progress import Progress


@dataclass(frozen=True)
class Invocation:
    """Holds what the user asked for."""

    overrides: tuple[str, ...] = ()
    multirun: bool = False
    config_dir: Path | None = None
    config_name: str | None = None


@dataclass(eq=False)
class SweepBuild(Goal):
    """One build of a sweep, or the only one. It has load's node, and once that has run, all the others."""

    settings: tuple[Setting, ...]
    request: Request = field(init=False)
    """It is unset if the config could not be composed."""
    stages: dict[str, DeclaredStage] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    """It is None until the checkpoint has been opened."""
    adapters: dict[str, Checkpoint] = field(default_factory=dict)
    """The checkpoint with each of `model.adapters` laid over it."""
    provenance: Provenance | None = None
    """It is None until the build has ended with programs."""
    companions: dict[str, "SweepBuild"] = field(default_factory=dict)
    """The builds of the further models that its use names. They are not among the workspace's own."""

    @property
    def overrides(self) -> list[str]:
        return [redact(str(setting)) for setting in self.settings]

    @property
    def programs(self) -> list[Node]:
        """The nodes whose artifacts the build runs and packs."""
        return self.nodes_of(ATTACH) or self.nodes_of(COMPILE)

    def nodes_of(self, stage: str) -> list[Node]:
        return [node for node in self.nodes if node.stage.name == stage]


class Workspace:
    """Nothing that a build uses can be collected until the `with` block ends."""

    def __init__(self, invocation: Invocation, progress: Progress) -> None:
        self.invocation = invocation
        self.progress = progress
        self._composer = Composer(invocation.config_dir, invocation.config_name)
        self.stages = self._composer.stages
        sweep = self._composer.sweep(invocation.overrides, multirun=invocation.multirun)
        for setting in (each for each in sweep[0] if each.key.partition(".")[0] == SECTION):
            raise InputError(f"{setting.key} would have no effect here. It is for `{command_name()} choose`.")
        self.builds = [SweepBuild(settings) for settings in sweep]
        self._compose()
        self.machine = next(build for build in self.builds if build.stages).request.config
        """A config to read the keys from that all builds share: `cache`, `executor` and the like."""
        self.store = Store(self.machine.cache.root, progress)
        self.remote = _open_remote(self.machine.cache, progress)
        self.code = CodeReader(self.store.index)
        self.revisions = cache(lambda look_up: look_up(self.store.index, progress))
        """Calls a task's `revisions`, so that a branch means one commit for the whole sweep."""
        self.actions: dict[Node, Action] = {}
        self.outcomes: dict[Action, Outcome] = {}

    def _compose(self) -> None:
        for build in self.builds:
            try:
                build.request = self._composer.compose(build.settings)
                build.request.check()
                build.stages = up_to(self.stages, build.request.config.until)
            except InputError as error:
                build.failure = error
        if not self.alive:
            raise InputError("\n".join(dict.fromkeys(str(build.failure) for build in self.builds)))
        for build in self.builds:
            if build.failure:
                self._announce(build)

    @property
    def alive(self) -> list[SweepBuild]:
        """The builds that have not failed."""
        return [build for build in self.builds if build.failure is None]

    def swept(self, build: SweepBuild) -> str:
        """Return the overrides that tell a build from the others, as one text."""
        return " ".join(self.swept_overrides(build))

    def swept_overrides(self, build: SweepBuild) -> list[str]:
        first, last = self.builds[0].settings, self.builds[-1].settings
        axes = zip(build.overrides, first, last, strict=True)
        return [override for override, one, other in axes if one != other]

    def fail(self, build: Goal, error: BuildError) -> None:
        assert isinstance(build, SweepBuild)
        if build.failure is None:
            build.failure = error
            self._announce(build)

    @contextmanager
    def failing(self, build: SweepBuild) -> Iterator[None]:
        """An error in the block fails this build alone."""
        try:
            yield
        except BuildError as error:
            self.fail(build, error)

    def _announce(self, build: SweepBuild) -> None:
        if len(self.builds) > 1 and build in self.builds:
            self.progress.note(f"{self.swept(build)} failed: {build.failure}")

    def outcome(self, node: Node) -> Outcome:
        action = self.actions.get(node)
        return self.outcomes[action] if action in self.outcomes else Outcome("skipped")

    def folder(self, node: Node) -> Path:
        """Return the folder of a node that has been built, fetched or found."""
        artifact = self.outcome(node).artifact
        assert artifact is not None, f"{node.label} is not in the cache"
        return self.store.root / artifact.path

    def bundle(self, build: SweepBuild) -> Bundle:
        """Return the folders that a finished build generates from."""
        programs = {str(node.task.part): PartFiles.at(self.folder(node)) for node in build.programs}
        companions = {name: self.bundle(other) for name, other in build.companions.items()}
        prefixes = tuple(self.folder(x) for x in build.nodes_of(PREFIXES) if self.outcome(x).artifact)
        return Bundle(self.folder(build.nodes[0]), programs, companions=companions, prefixes=prefixes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.store.close()


def _open_remote(config: CacheConfig, progress: Progress) -> Remote | None:
    if not (url := config.remote):
        return None
    if "://" not in url:
        url = str(Path(os.path.expanduser(url)).absolute())  # noqa: PTH111 (never raises)
    return Remote(RemoteSettings(url, config.push, config.timeout_s, config.push_private), progress)
