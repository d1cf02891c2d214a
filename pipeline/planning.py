"""What a build would do, and at what cost. No artifact is written and no weights are downloaded."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from pipeline.cache.manifest import Manifest
from pipeline.cache.reasons import why_missing
from pipeline.execution.calls import call_for
from pipeline.execution.checkpoints import Checkpoints
from pipeline.execution.preflight import disk_shortfall, memory_shortfall
from pipeline.execution.sharing import dispensable
from pipeline.graph.declaration import LOAD, Stage, function
from pipeline.graph.nodes import Node, later_nodes, later_tasks, load_node
from pipeline.workspace import Member, Outcome, Workspace
from stages.lib.estimates import device_bytes
from stages.lib.models.checkpoints.opening import Checkpoint
from stages.lib.models.facts import ModelFacts
from stages.tasks import Task


@dataclass(frozen=True)
class PlannedStep:
    stage: str
    part: str | None
    key: str | None
    status: Literal["hit", "remote", "miss", "unknown"]
    reason: str | None = None
    disk_bytes: int = 0
    memory_bytes: int = 0


@dataclass
class Plan:
    """For one member. What it shares with an earlier member costs it nothing."""

    stages: list[PlannedStep] = field(default_factory=list)
    download_bytes: int = 0
    device_weights_bytes: int = 0
    device_state_bytes: int = 0
    notes: list[str] = field(default_factory=list)

    @property
    def disk_bytes(self) -> int:
        return sum(step.disk_bytes for step in self.stages)

    @property
    def memory_bytes(self) -> int:
        return max((step.memory_bytes for step in self.stages), default=0)


class Planner:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._checkpoints = Checkpoints(workspace)
        self._loaded = cache(self._load)
        self._reasons: dict[Node, str] = {}
        self._offered: dict[Node, Manifest] = {}
        self._counted: set[object] = set()
        self._downloads: dict[Path, int] = {}

    def plan(self) -> tuple[list[Plan], list[str]]:
        """A plan for each member, and warnings of what this machine lacks for them."""
        workspace = self._workspace
        plans = {member: Plan() for member in workspace.members}
        for member in workspace.alive:
            with workspace.failing(member):
                self._fill(plans[member], member)
        stored = sum(plan.disk_bytes for plan in plans.values())
        memory = max(plan.memory_bytes for plan in plans.values())
        disk = disk_shortfall([(workspace.store.root, stored), *self._downloads.items()])
        return list(plans.values()), list(filter(None, [disk, memory_shortfall("The build", memory)]))

    def _fill(self, plan: Plan, member: Member) -> None:
        checkpoint = self._checkpoints.open(member.request.config.model)
        load = load_node(member.stages[LOAD], member.request, checkpoint, self._workspace.code)
        member.nodes = [load]
        plan.stages.append(self._step(load))
        facts, manifest = self._loaded(load)
        member.request = request = replace(member.request, known_facts=facts)
        request.check()
        if manifest:
            member.nodes += later_nodes(member.stages, request, load, manifest, self._workspace.code)
        tasks = list(later_tasks(member.stages, request))
        plan.stages += self._later_steps(member, tasks)
        plan.device_weights_bytes, plan.device_state_bytes = device_bytes(request)
        plan.notes = list(facts.notes)
        pending = [
            pair
            for pair, step in zip(tasks, plan.stages[1:], strict=True)
            if step.status in ("miss", "unknown")
        ]
        if (
            any(stage.checkpoint == "weights" for stage, _ in pending)
            and checkpoint.root not in self._downloads
        ):
            plan.download_bytes = self._downloads[checkpoint.root] = checkpoint.download_bytes()
        for _, task in pending:
            if task.check:
                task.check()

    def _load(self, node: Node) -> tuple[ModelFacts, Manifest | None]:
        """The facts, and load's manifest if it can be had without the weights being downloaded."""
        workspace = self._workspace
        if outcome := workspace.outcomes.get(node):
            return ModelFacts.read(workspace.folder(node)), outcome.manifest
        with TemporaryDirectory() as scratch:
            out, offered = Path(scratch), self._offered.get(node)
            if workspace.remote and offered and workspace.remote.download(offered, out, node.label):
                return ModelFacts.read(out), offered
        with workspace.progress.task("Reading the model"), TemporaryDirectory() as scratch:
            if node.stage.describe and node.checkpoint.download_bytes():
                return function(node.stage.describe)(node.checkpoint, node.task.options), None
            out = Path(scratch)
            digests = call_for(node, workspace.store.root, out)(workspace.progress)
            return ModelFacts.read(out), workspace.store.describe(out, node.recipe, digests)

    def _later_steps(self, member: Member, tasks: list[tuple[Stage, Task]]) -> Iterator[PlannedStep]:
        load, *later = member.nodes
        if not later:
            yield from (self._unknown(*pair, load.checkpoint, "known once load has run") for pair in tasks)
            return
        unknown: set[Node] = set()
        steps = {}
        for node in later:
            if (node.stage.checkpoint == "weights" and not load.checkpoint.weights) or unknown & {
                *node.needs
            }:
                unknown.add(node)
                steps[node] = self._unknown(
                    node.stage, node.task, load.checkpoint, "the weights are not there"
                )
            else:
                steps[node] = self._step(node)
        missing = [node for node in later if node not in self._workspace.outcomes]
        for node in dispensable(self._workspace, missing, self._offered, runs_programs=False) & {*missing}:
            steps[node] = replace(steps[node], reason="not needed", disk_bytes=0, memory_bytes=0)
        yield from steps.values()

    def _step(self, node: Node) -> PlannedStep:
        workspace = self._workspace
        step = PlannedStep(node.stage.name, node.task.part, node.key, "hit")
        found = workspace.store.look(node.place)
        if found.state == "hit":
            workspace.outcomes[node] = Outcome("cached", found.manifest)
            return step
        if workspace.remote and (offered := workspace.remote.manifest(node.recipe)):
            self._offered[node] = offered
            return self._once(node, replace(step, status="remote", disk_bytes=offered.size))
        damage = found.problem and f"{found.state}: {found.problem}"
        reason = self._reasons[node] = damage or why_missing(node, workspace.store, self._reasons)
        costs = replace(step, disk_bytes=node.task.disk, memory_bytes=node.task.memory)
        return self._once(node, replace(costs, status="miss", reason=reason))

    def _unknown(self, stage: Stage, task: Task, checkpoint: Checkpoint, reason: str) -> PlannedStep:
        step = PlannedStep(stage.name, task.part, None, "unknown", reason, task.disk, task.memory)
        return self._once((stage.name, task.part, repr(task.options), checkpoint.root), step)

    def _once(self, work: object, step: PlannedStep) -> PlannedStep:
        if work in self._counted:
            return replace(step, reason="shared with an earlier member", disk_bytes=0, memory_bytes=0)
        self._counted.add(work)
        return step
