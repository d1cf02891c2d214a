"""Builds the members of a sweep. Each distinct node is settled once, and a failure stops only its users."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace

from pipeline.cache.locks import Lock, allow_open_files
from pipeline.cache.manifest import Manifest
from pipeline.cache.origins import mark_used, write_origin
from pipeline.cache.reasons import why_missing
from pipeline.execution import preflight
from pipeline.execution.builder import Builder
from pipeline.execution.checkpoints import Checkpoints
from pipeline.execution.outcomes import origins_of
from pipeline.execution.runners import Job, Runner, SerialRunner
from pipeline.execution.sharing import Pusher, dispensable
from pipeline.graph.declaration import LOAD
from pipeline.graph.nodes import Node, later_nodes, load_node
from pipeline.lockfile import Lockfile
from pipeline.workspace import Member, Outcome, Workspace
from stages.errors import BuildError, InputError, StageError
from stages.lib.models.facts import ModelFacts
from stages.spelling import hint

FORCED = "forced"


@dataclass(frozen=True)
class Policy:
    force: Sequence[str] = ()
    """Stages to build again in place."""
    check: bool = False
    """Build every reproducible stage a second time, and compare."""
    lockfile: Lockfile | None = None
    """Fail whatever would not match it."""
    runs_programs: bool = False
    """Without a card, running a QPC takes its export, which a build alone would not fetch."""
    admit: Callable[[Member, list[Node]], None] | None = None
    """Raises to fail a member before anything is written for it.

    It is given the nodes that are not cached: once for load, and once for all that follow.
    """


class Executor:
    def __init__(self, workspace: Workspace, policy: Policy) -> None:
        for name in policy.force:
            if name not in workspace.stages:
                raise InputError(f"--force takes a stage, not {name!r}. {hint(name, workspace.stages)}")
        self._workspace = workspace
        self._policy = policy
        self._store, self._progress = workspace.store, workspace.progress
        self._outcomes = workspace.outcomes
        self._builder = Builder(self._store, self._progress)
        self._pusher = Pusher(workspace)
        self._locks: dict[Node, Lock] = {}
        self._reasons: dict[Node, str] = {}
        self._checkpoints = Checkpoints(workspace)

    def run(self) -> None:
        """Fill in the workspace's members and outcomes."""
        workspace = self._workspace
        with _open_runner(workspace, self._pusher) as self._runner:
            for add_nodes in (self._add_load, self._add_later):
                for member in workspace.alive:
                    with workspace.failing(member):
                        add_nodes(member)
                        if self._policy.lockfile:
                            self._policy.lockfile.admit(member)
                self._settle(self._unsettled())
        if self._policy.check:
            self._check()
        self._pusher.finish()

    def _add_load(self, member: Member) -> None:
        model, lockfile = member.request.config.model, self._policy.lockfile
        checkpoint = self._checkpoints.open(lockfile.pin(model) if lockfile else model)
        preflight.require_weights(checkpoint, member.stages)
        member.nodes = [load_node(member.stages[LOAD], member.request, checkpoint, self._workspace.code)]

    def _add_later(self, member: Member) -> None:
        (load,) = member.nodes
        manifest = self._outcomes[load].manifest
        assert manifest is not None
        member.request = replace(member.request, known_facts=ModelFacts.read(self._workspace.folder(load)))
        member.request.check()
        member.nodes += later_nodes(member.stages, member.request, load, manifest, self._workspace.code)

    def _unsettled(self, among: Iterable[Member] | None = None) -> list[Node]:
        """Each after those that it reads."""
        nodes = (node for member in among or self._workspace.alive for node in member.nodes)
        return [node for node in dict.fromkeys(nodes) if node not in self._outcomes]

    def _settle(self, nodes: list[Node]) -> None:
        self._lock(nodes)
        for node in nodes:
            self._look(node)
        offered = self._offered()
        self._admit(offered)
        self._fetch(offered)
        for node, outcome in self._runner.run(self._jobs()):
            self._record(node, outcome)
        for node in nodes:
            self._outcomes.setdefault(node, Outcome("skipped"))
            self._locks[node].share()
        for member in self._workspace.members:
            for key, origin in origins_of(self._workspace, member).items():
                write_origin(self._store, key, origin)

    def _lock(self, nodes: list[Node]) -> None:
        """Always in the same order, so that two builds with --force cannot wait for each other."""
        allow_open_files(len(self._locks) + len(nodes))
        for node in sorted(nodes, key=lambda node: node.key):
            forced = node.stage.name in self._policy.force
            holder = "other processes to finish with" if forced else "gc or --force to finish with"
            lock = self._store.lock(node.key, "use")
            lock.acquire(self._progress, f"{holder} {node.label} ({node.key})", shared=not forced)
            self._locks[node] = self._workspace.locks.enter_context(lock)

    def _look(self, node: Node) -> None:
        started, folder = time.perf_counter(), self._workspace.folder(node)
        found = self._store.look(node.place)
        if found.state == "newer":
            message = f"{folder} is left alone: {found.problem}. Upgrade, or give another cache.dir."
            self._record(node, Outcome("failed", failure=StageError(message)))
        elif node.stage.name in self._policy.force:
            self._reasons[node] = FORCED
        elif found.state == "damaged":
            self._progress.note(f"{folder} is damaged: {found.problem}. It is rebuilt.")
            self._reasons[node] = f"damaged: {found.problem}"
        elif found.state == "hit":
            self._record(node, Outcome("cached", found.manifest, time.perf_counter() - started))

    def _offered(self) -> dict[Node, Manifest]:
        """What the remote has of the nodes that are missing here."""
        if (remote := self._workspace.remote) is None:
            return {}
        unforced = [node for node in self._unsettled() if node.stage.name not in self._policy.force]
        return {node: manifest for node in unforced if (manifest := remote.manifest(node.recipe))}

    def _wanted(self, offered: dict[Node, Manifest]) -> list[Node]:
        missing = self._unsettled()
        if self._policy.check:
            return missing
        spared = dispensable(self._workspace, missing, offered, runs_programs=self._policy.runs_programs)
        return [node for node in missing if node not in spared or node in self._reasons]

    def _admit(self, offered: dict[Node, Manifest]) -> None:
        """Fail now whatever is sure to fail later."""
        workspace = self._workspace
        for member in workspace.alive:
            with workspace.failing(member):
                missing = self._unsettled([member])
                if self._policy.admit:
                    self._policy.admit(member, missing)
                for node in missing:
                    if node.task.check and node not in offered:
                        node.task.check()
        try:
            preflight.check_room(workspace, self._wanted(offered), offered)
        except BuildError as error:
            for member in workspace.alive:
                if self._unsettled([member]):
                    workspace.fail(member, error)

    def _fetch(self, offered: dict[Node, Manifest]) -> None:
        # A fetch that fails leaves a node to be built, which can need one that was spared until then.
        while nodes := [node for node in self._wanted(offered) if node in offered]:
            for node in nodes:
                assert self._workspace.remote
                outcome = self._builder.fetch(node, self._workspace.remote, offered.pop(node))
                if outcome.status != "skipped":
                    self._record(node, outcome)

    def _jobs(self) -> list[Job]:
        missing = self._wanted({})
        for node in missing:
            if node not in self._reasons:
                self._reasons[node] = why_missing(node, self._store, self._reasons)
        return [Job(node, self._reasons[node], force=self._reasons[node] == FORCED) for node in missing]

    def _record(self, node: Node, outcome: Outcome) -> None:
        if self._policy.lockfile and outcome.manifest and not outcome.failure:
            try:
                self._policy.lockfile.verify(node, outcome.manifest)
            except BuildError as error:
                outcome = replace(outcome, status="failed", failure=error)
        self._outcomes[node] = outcome
        if outcome.failure:
            for member in self._workspace.alive:
                if node in member.nodes:
                    self._workspace.fail(member, outcome.failure)
        elif outcome.manifest:
            mark_used(self._store, node.key)
            if outcome.status != "fetched":
                self._pusher.push(node, outcome.manifest, replace=self._reasons.get(node) == FORCED)

    def _check(self) -> None:
        for node, outcome in list(self._outcomes.items()):
            if outcome.manifest and node.stage.reproducible and self._workspace.is_wanted(node):
                try:
                    self._builder.check(node, outcome.manifest)
                except BuildError as error:
                    self._record(node, replace(outcome, status="failed", failure=error))


def _open_runner(workspace: Workspace, pusher: Pusher) -> AbstractContextManager[Runner]:
    if workspace.machine.executor == "ray":
        from pipeline.execution.cluster import RayRunner

        return closing(RayRunner(workspace, pusher))
    if workspace.machine.jobs > 1:
        from pipeline.execution.parallel import ParallelRunner

        return closing(ParallelRunner(workspace))
    return nullcontext(SerialRunner(workspace))
