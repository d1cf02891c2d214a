"""The executor takes a sweep's builds through the engine: first their checkpoints, then all that follows."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from pipeline.building import preflight
from pipeline.building.checkpoints import Checkpoints
from pipeline.building.companions import add_companions, blaming, check_companion
from pipeline.building.lockfile import Lockfile
from pipeline.building.nodes import add_facts, add_later, add_load
from pipeline.building.recording import record_provenance
from pipeline.building.workspace import SweepBuild, Workspace
from pipeline.engine.cache.pusher import Pusher
from pipeline.engine.declaration import shown_names
from pipeline.engine.execution.runners import ActionRunner, SerialRunner
from pipeline.engine.execution.scheduler import Scheduler
from pipeline.engine.execution.survey import Survey
from pipeline.engine.nodes import Node
from stages.errors import BuildError, InputError
from stages.lib.models.facts import ModelFacts
from stages.spelling import hint


@dataclass(frozen=True)
class Policy:
    force: Sequence[str] = ()
    """The stages to run again, though their artifacts exist."""
    check: bool = False
    """Whether to run every reproducible stage a second time, and compare."""
    lockfile: Lockfile | None = None
    """Whatever would not match it fails."""
    runs_programs: bool = False
    """Without a card, running a QPC takes its export, which a build alone would not fetch."""
    admit: Callable[[Workspace, SweepBuild, list[Node]], None] | None = None
    """Raises to fail a build before anything is written for it.

    It is given the nodes that are not cached: once for load, and once for all that follow.
    """
    commits: Mapping[str, str] | None = None
    """The commit that each branch of the Hub stands for, where no lock file says."""


class Executor:
    def __init__(self, workspace: Workspace, policy: Policy) -> None:
        for name in policy.force:
            if name not in (stages := shown_names(workspace.stages)):
                raise InputError(f"--force takes a stage, not {name!r}. {hint(name, stages)}")
        self._workspace, self._policy = workspace, policy
        store, remote, lockfile = workspace.store, workspace.remote, policy.lockfile
        self._checkpoints = Checkpoints(workspace, lockfile.commits if lockfile else policy.commits)
        self._pusher = Pusher(remote, store.root) if remote else None
        self._survey = Survey(store, remote, policy.force, lockfile.pins if lockfile else {})
        verify = lockfile.verify if lockfile else None
        self._scheduler = Scheduler(store, self._survey, self._pusher, workspace.fail, verify)
        workspace.actions, workspace.outcomes = self._scheduler.actions, self._scheduler.outcomes

    def run(self) -> None:
        """Fill in the workspace's builds and outcomes."""
        try:
            self._build()
        finally:  # A sweep that is interrupted may have found a program to be wrong already.
            for build in self._workspace.builds:
                for each in (*build.companions.values(), build):
                    record_provenance(self._workspace, each)
        if self._pusher:
            self._pusher.finish()

    def _build(self) -> None:
        workspace = self._workspace
        with closing(self._open_runner()) as runner:
            self._settle(workspace.builds, self._add_load, runner)
            for build in workspace.alive:
                with workspace.failing(build):
                    self._add_facts(build)
                    add_companions(workspace, build)
                    self._build_companions(build, runner)
            self._settle(workspace.builds, self._add_later, runner)
        if self._policy.check:
            self._scheduler.check(workspace.alive)

    def _settle(
        self, builds: Sequence[SweepBuild], add_nodes: Callable[[SweepBuild], None], runner: ActionRunner
    ) -> None:
        """Give the builds more nodes, and run them. A build that has failed is left out."""
        for build in _alive(builds):
            with self._workspace.failing(build):
                add_nodes(build)
        self._admit(builds)
        self._scheduler.run(_alive(builds), runner)

    def _build_companions(self, build: SweepBuild, runner: ActionRunner) -> None:
        def add_rest(name: str, other: SweepBuild) -> None:
            self._add_facts(other)
            check_companion(other.request)
            build.request.use.check_companion(
                name, *(self._workspace.folder(b.nodes[0]) for b in (build, other))
            )
            self._add_later(other)

        for name, other in build.companions.items():
            with blaming(name):
                self._settle([other], self._add_load, runner)
                self._settle([other], partial(add_rest, name), runner)
                if other.failure:
                    raise other.failure

    def _add_load(self, build: SweepBuild) -> None:
        model, policy = build.request.config.model, self._policy
        checkpoint = self._checkpoints.open(model)
        preflight.require_weights(checkpoint, build)
        build.adapters = self._checkpoints.open_adapters(model)
        add_load(self._workspace, build, checkpoint)
        build.needs_every_artifact = policy.check

    def _add_facts(self, build: SweepBuild) -> None:
        folder = self._workspace.folder(build.nodes[0])
        add_facts(build, ModelFacts.read(folder), folder)

    def _add_later(self, build: SweepBuild) -> None:
        add_later(self._workspace, build)
        build.needs_every_artifact |= self._policy.runs_programs and build.request.card is None

    def _admit(self, builds: Sequence[SweepBuild]) -> None:
        """Fail now whatever is sure to fail later."""
        workspace, policy = self._workspace, self._policy
        missing = {}
        for build in _alive(builds):
            with workspace.failing(build):
                if policy.lockfile:
                    policy.lockfile.admit(build)
                forecasts = [each for each in self._survey.forecast(build) if each.finding.state != "hit"]
                if policy.admit and build in workspace.builds:
                    policy.admit(workspace, build, [each.node for each in forecasts])
                preflight.check_tasks(forecasts)
                missing[build] = forecasts
        try:
            preflight.check_room(workspace, (each for forecasts in missing.values() for each in forecasts))
        except BuildError as error:
            for build in (build for build, forecasts in missing.items() if forecasts):
                workspace.fail(build, error)

    def _open_runner(self) -> ActionRunner:
        machine, store = self._workspace.machine, self._workspace.store
        if machine.executor == "ray":
            from pipeline.engine.execution.cluster import RayRunner

            assert self._pusher
            return RayRunner(store, self._pusher, store.root if machine.cache.dir else None)
        if machine.jobs > 1:
            from pipeline.engine.execution.parallel import ParallelRunner

            memory = machine.memory_gib * 2**30 if machine.memory_gib else preflight.available_memory()
            return ParallelRunner(store, machine.jobs, memory)
        return SerialRunner(store)


def _alive(builds: Sequence[SweepBuild]) -> list[SweepBuild]:
    return [build for build in builds if build.failure is None]
