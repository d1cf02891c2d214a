"""Everything that one invocation works with: its members, the stage graph, the caches and its locks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pipeline.cache.manifest import Manifest
from pipeline.cache.remote import Remote, redact
from pipeline.cache.store import Store
from pipeline.config.composition import Composer
from pipeline.config.overrides import Setting
from pipeline.graph.code import Code
from pipeline.graph.declaration import Stage, read_stages, up_to
from pipeline.graph.nodes import Node
from pipeline.results import Status
from stages.errors import BuildError, InputError
from stages.lib.request import Request
from stages.lib.runtime.bundle import Bundle, Part
from stages.progress import Progress


@dataclass(frozen=True)
class Invocation:
    """What the user asked for."""

    overrides: tuple[str, ...] = ()
    multirun: bool = False
    config_dir: Path | None = None
    config_name: str | None = None


@dataclass(frozen=True)
class Outcome:
    """What became of a node."""

    status: Status
    manifest: Manifest | None = None
    seconds: float = 0.0
    reason: str | None = None
    failure: BuildError | None = None


@dataclass(eq=False)
class Member:
    """One build of a sweep, filled in as it becomes known."""

    settings: tuple[Setting, ...]
    request: Request = field(init=False)
    """Unset if the config could not be composed."""
    stages: dict[str, Stage] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    """Load's, and once that has run, those that follow it."""
    failure: BuildError | None = None

    @property
    def overrides(self) -> list[str]:
        return [redact(str(setting)) for setting in self.settings]


class Workspace:
    """Nothing that a member uses can be collected until the `with` block ends."""

    def __init__(self, invocation: Invocation, progress: Progress) -> None:
        self.invocation = invocation
        self.progress = progress
        self._composer = Composer(invocation.config_dir, invocation.config_name)
        self.stages = read_stages(self._composer.folders)
        sweep = self._composer.members(invocation.overrides, multirun=invocation.multirun)
        self.members = [Member(settings) for settings in sweep]
        self._compose()
        self.machine = next(member for member in self.members if member.stages).request.config
        """A config to read the keys from that all members share: `cache`, `executor` and the like."""
        self.store = Store(self.machine.cache.root, progress)
        self.remote = Remote(self.machine.cache, progress) if self.machine.cache.remote else None
        self.code = Code(self.store.index)
        self.outcomes: dict[Node, Outcome] = {}
        self.locks = ExitStack()

    def _compose(self) -> None:
        for member in self.members:
            try:
                composed = self._composer.compose(member.settings)
                member.request = Request(composed.config, composed.defaulted)
                member.request.check()
                member.stages = up_to(self.stages, composed.config.until)
            except InputError as error:
                member.failure = error
        if not self.alive:
            raise InputError("\n".join(dict.fromkeys(str(member.failure) for member in self.members)))
        for member in self.members:
            if member.failure:
                self._announce(member)

    @property
    def alive(self) -> list[Member]:
        """The members that have not failed."""
        return [member for member in self.members if member.failure is None]

    def is_wanted(self, node: Node) -> bool:
        return any(node in member.nodes for member in self.alive)

    def swept(self, member: Member) -> str:
        """The overrides that tell a member from the others."""
        first, last = self.members[0].settings, self.members[-1].settings
        axes = zip(member.overrides, first, last, strict=True)
        return " ".join(override for override, one, other in axes if one != other)

    def fail(self, member: Member, error: BuildError) -> None:
        if member.failure is None:
            member.failure = error
            self._announce(member)

    @contextmanager
    def failing(self, member: Member) -> Iterator[None]:
        """An error in the block fails this member alone."""
        try:
            yield
        except BuildError as error:
            self.fail(member, error)

    def _announce(self, member: Member) -> None:
        if len(self.members) > 1:
            self.progress.note(f"{self.swept(member)} failed: {member.failure}")

    def folder(self, node: Node) -> Path:
        return self.store.root / node.place

    def bundle(self, member: Member) -> Bundle:
        """The folders that a built member generates from."""
        programs = {
            str(node.task.part): Part.at(self.folder(node)) for node in member.nodes if node.is_program
        }
        return Bundle(self.folder(member.nodes[0]), programs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.locks.close()
        self.store.close()
