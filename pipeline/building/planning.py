"""A plan says what a build would do, and at what cost. It writes no artifact and downloads no weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from pipeline.building import preflight
from pipeline.building.checkpoints import Checkpoints
from pipeline.building.companions import add_companions, blaming, check_companion
from pipeline.building.lockfile import Lockfile
from pipeline.building.nodes import add_facts, add_later, add_load
from pipeline.building.workspace import SweepBuild, Workspace
from pipeline.config.stages import LOAD
from pipeline.engine.actions import Action
from pipeline.engine.declaration import function
from pipeline.engine.execution.calls import call_for
from pipeline.engine.execution.producer import describe
from pipeline.engine.execution.survey import Forecast, Survey, Whereabouts
from pipeline.engine.nodes import Node, with_inner_steps
from pipeline.engine.reasons import why_missing
from stages.lib.estimates import device_bytes, token_capacity
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.facts import ModelFacts
from stages.lib.targets.sizing import Sizing, devices_and_cards

PRECEDENCE = ("miss", "unknown", "remote", "hit")
"""A stage is shown with the first of these that it or one of its inner steps has."""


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
    """The plan of one build. What it shares with an earlier build of the sweep costs it nothing."""

    stages: list[PlannedStep] = field(default_factory=list)
    download_bytes: int = 0
    device_weights_bytes: int = 0
    device_state_bytes: int = 0
    token_capacity: int = 0
    """How many tokens fit at once, over all slots."""
    sizing: list[Sizing] = field(default_factory=list)
    """Each program's memory and work on its devices, by calculation."""
    devices: int = 0
    cards: int | None = 0
    """These two are for all programs together, each on devices of its own."""
    notes: list[str] = field(default_factory=list)
    companions: dict[str, "Plan"] = field(default_factory=dict)
    """The plan of each further model that the build names. Its sizes are not in those above."""

    @property
    def disk_bytes(self) -> int:
        return sum(step.disk_bytes for step in self.stages)

    @property
    def memory_bytes(self) -> int:
        return max((step.memory_bytes for step in self.stages), default=0)


class Planner:
    def __init__(self, workspace: Workspace, lockfile: Lockfile | None = None) -> None:
        """A build that would not match the `lockfile` fails."""
        self._workspace, self._lockfile = workspace, lockfile
        self._checkpoints = Checkpoints(workspace, lockfile.commits if lockfile else None)
        self._survey = Survey(workspace.store, workspace.remote, (), lockfile.pins if lockfile else {})
        self._facts: dict[Node, ModelFacts] = {}
        self._why_missing = cache(lambda action: why_missing(action, workspace.store.recipes))
        self._counted: set[Action | Node] = set()
        self._downloads: dict[Path, int] = {}

    def plan(self) -> tuple[list[Plan], list[str]]:
        """Return a plan for each build, and warnings of what this machine lacks for them."""
        workspace = self._workspace
        plans = {build: Plan() for build in workspace.builds}
        for build in workspace.alive:
            with workspace.failing(build):
                self._fill(plans[build], build)
        every = [each for plan in plans.values() for each in (plan, *plan.companions.values())]
        stored, memory = sum(plan.disk_bytes for plan in every), max(plan.memory_bytes for plan in every)
        disk = preflight.disk_shortfall([(workspace.store.root, stored), *self._downloads.items()])
        return list(plans.values()), list(
            filter(None, [disk, preflight.memory_shortfall("The build", memory)])
        )

    def _fill(self, plan: Plan, build: SweepBuild) -> None:
        checkpoint = self._checkpoints.open(build.request.config.model)
        build.adapters = self._checkpoints.open_adapters(build.request.config.model)
        add_load(self._workspace, build, checkpoint)
        (load,) = self._survey.forecast(build)
        plan.stages = [self._step([load])]
        if load.node not in self._facts:
            self._facts[load.node] = self._read_facts(load, checkpoint)
        stored = load.finding.manifest if load.finding.state == "hit" else None
        folder = self._workspace.store.root / stored.path if stored else None
        add_facts(build, facts := self._facts[load.node], folder)
        if build in self._workspace.builds:
            add_companions(self._workspace, build)
        else:
            check_companion(build.request)
        for name, other in build.companions.items():
            with blaming(name):
                self._fill(plan.companions.setdefault(name, Plan()), other)
        add_later(self._workspace, build)
        readers = list(filter(preflight.reads_weights, build.nodes))
        unknowable = [] if checkpoint.parts[0].weights else readers
        forecasts = {each.node: each for each in self._survey.forecast(build, unknowable)}
        for nodes in with_inner_steps(build.nodes[1:]):
            step = self._step([forecasts[node] for node in nodes])
            plan.stages.append(
                replace(step, reason="the weights are not there") if nodes[0] in unknowable else step
            )
        plan.device_weights_bytes, plan.device_state_bytes = device_bytes(build.request)
        plan.token_capacity = token_capacity(build.request)
        plan.sizing = build.request.sizings
        plan.devices, plan.cards = devices_and_cards(plan.sizing)
        plan.notes = [*facts.notes, *build.request.form_notes]
        if any(forecasts[node].must_run for node in readers):
            parts = {part.root / (part.gguf_file or ""): part for part in checkpoint.parts}
            new = {at: part.download_bytes() for at, part in parts.items() if at not in self._downloads}
            plan.download_bytes = sum(new.values())
            self._downloads |= new
        if self._lockfile:
            self._lockfile.admit(build)
        preflight.check_tasks(forecasts.values())

    def _read_facts(self, load: Forecast, checkpoint: Checkpoint) -> ModelFacts:
        """Also tell the survey what load would write, if that can be found without the weights."""
        workspace, action, finding = self._workspace, load.action, load.finding
        assert action is not None
        if finding.state == "hit" and finding.manifest:
            return ModelFacts.read(workspace.store.root / finding.manifest.path)
        with TemporaryDirectory() as scratch:
            out, remote = Path(scratch), workspace.remote if finding.state == "remote" else None
            if remote and finding.manifest and remote.download(action.key, finding.manifest, out, LOAD):
                return ModelFacts.read(out)
        with workspace.progress.task("Reading the model"), TemporaryDirectory() as scratch:
            if (without_writing := workspace.stages[LOAD].describe) and checkpoint.download_bytes():
                facts: ModelFacts = function(without_writing)(checkpoint, load.node.task.options)
                return facts
            out = Path(scratch)
            digests = call_for(action, workspace.store.root, out)(workspace.progress)
            manifest = describe(action, out, digests, workspace.progress)
            self._survey.revise(action, Whereabouts("miss", manifest, finding.reason))
            return ModelFacts.read(out)

    def _step(self, forecasts: Sequence[Forecast]) -> PlannedStep:
        """`forecasts` are those of a stage's inner steps, and then its own."""
        own = forecasts[-1]
        needed = [each for each in forecasts if each is own or not each.is_spared]
        first = min(needed, key=lambda each: PRECEDENCE.index(each.finding.state))
        key = own.action.key if own.action else None
        step = PlannedStep(own.node.stage.name, own.node.task.part, key, first.finding.state)
        if step.status == "hit":
            return step
        if own.is_spared:
            return replace(step, reason="not needed")
        if (own.action or own.node) in self._counted:
            return replace(step, reason="shared with an earlier build")
        self._counted.add(own.action or own.node)
        return replace(
            step,
            reason=self._reason(first),
            disk_bytes=sum(map(preflight.disk_bytes, forecasts)),
            memory_bytes=max((each.node.task.memory for each in forecasts if each.must_run), default=0),
        )

    def _reason(self, forecast: Forecast) -> str | None:
        if forecast.action is None:
            return "follows a miss, and may be reused"
        if forecast.finding.state == "remote":
            return None
        return forecast.finding.reason or self._why_missing(forecast.action)
