"""The scheduler settles each distinct action of a sweep once. A failure stops only the goals that need it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from pipeline.engine.actions import Action, Outcome
from pipeline.engine.cache.manifest import Manifest
from pipeline.engine.cache.pusher import Pusher
from pipeline.engine.cache.store import Store
from pipeline.engine.execution.producer import Order, Producer
from pipeline.engine.execution.runners import ActionRunner
from pipeline.engine.execution.survey import FORCED, Forecast, Survey, Whereabouts
from pipeline.engine.nodes import Goal, Node
from pipeline.engine.reasons import why_missing
from stages.errors import BuildError


class Scheduler:
    """Each outcome can give later nodes their keys, so a goal is surveyed again whenever it gets one."""

    def __init__(
        self,
        store: Store,
        survey: Survey,
        pusher: Pusher | None,
        fail: Callable[[Goal, BuildError], None],
        verify: Callable[[Action, Manifest], None] | None = None,
    ) -> None:
        """`verify` sees every artifact, and raises to fail its action."""
        self._store, self._survey, self._pusher = store, survey, pusher
        self._fail, self._verify = fail, verify
        self._producer = Producer(store)
        self.actions: dict[Node, Action] = {}
        self.outcomes: dict[Action, Outcome] = {}

    def run(self, goals: Sequence[Goal], runner: ActionRunner) -> None:
        """Settle all the goals' nodes, those of earlier goals first."""
        blocked = {goal: self._advance(goal) for goal in goals}
        running: set[Action] = set()
        while True:
            for waits in blocked.values():
                for action, finding in waits.items():
                    if action not in running and runner.has_room(action):
                        running.add(action)
                        runner.start(self._order(action, finding))
            if not running:
                return
            action, outcome = runner.wait()
            running.remove(action)
            self._settle(action, outcome)
            blocked |= {goal: self._advance(goal) for goal, waits in blocked.items() if action in waits}

    def check(self, goals: Sequence[Goal]) -> None:
        """Run every reproducible action a second time, and fail those that give other bytes."""
        checked: set[Action] = set()
        for goal in goals:
            for action in [self.actions[node] for node in goal.all_nodes if node.stage.reproducible]:
                outcome = self.outcomes[action]
                if outcome.artifact and action not in checked:
                    checked.add(action)
                    try:
                        self._producer.check(action, outcome.artifact)
                    except BuildError as error:
                        self.outcomes[action] = outcome = replace(outcome, status="failed", failure=error)
                if outcome.failure:
                    self._fail(goal, outcome.failure)
                    break

    def _advance(self, goal: Goal) -> dict[Action, Whereabouts]:
        """Settle what needs no stage to run, and return the actions that are ready to."""
        ready: dict[Action, Whereabouts] = {}
        settled: set[Node] = set()
        for forecast in self._survey.forecast(goal):
            node, action, finding = forecast.node, forecast.action, forecast.finding
            if action is None or not settled.issuperset(node.prerequisites):
                continue
            self.actions[node] = action
            if action not in self.outcomes or self.outcomes[action].status == "skipped":
                if finding.state == "remote" and not forecast.is_spared:
                    self._fetch(action, finding)
                    return self._advance(goal)
                if (outcome := self._without_running(action, forecast)) is None:
                    self.outcomes.pop(action, None)
                    ready[action] = finding
                    continue
                self._settle(action, outcome)
            if failure := self.outcomes[action].failure:
                self._fail(goal, failure)
                return {}
            settled.add(node)
        return ready

    def _without_running(self, action: Action, forecast: Forecast) -> Outcome | None:
        finding = forecast.finding
        if finding.obstacle:
            return Outcome("failed", failure=finding.obstacle)
        if finding.state == "hit":
            return Outcome("cached", finding.manifest, finding.seconds)
        if not forecast.is_spared or finding.manifest is None:
            return None
        if finding.state == "remote" and not self._store.recipes.read(action.node.stage.name, action.key):
            # With this record, later builds find what the artifact holds without asking the remote.
            with contextlib.suppress(OSError), self._store.turn(action.key, action.label):
                self._store.recipes.write(action.record(finding.manifest))
        return Outcome("skipped", finding.manifest)

    def _fetch(self, action: Action, finding: Whereabouts) -> None:
        assert self._pusher and finding.manifest
        outcome = self._producer.fetch(action, self._pusher.remote, finding.manifest)
        if outcome.status == "skipped":
            self._survey.revise(action, replace(finding, state="miss"))
        else:
            self._settle(action, outcome)

    def _order(self, action: Action, finding: Whereabouts) -> Order:
        reason = finding.reason or why_missing(action, self._store.recipes)
        return Order(action, reason, force=reason == FORCED)

    def _settle(self, action: Action, outcome: Outcome) -> None:
        if outcome.manifest and self._verify:
            try:
                self._verify(action, outcome.manifest)
            except BuildError as error:
                outcome = replace(outcome, status="failed", manifest=outcome.artifact, failure=error)
        self.outcomes[action] = outcome
        if outcome.failure:
            self._survey.revise(action, Whereabouts("miss", obstacle=outcome.failure))
        elif artifact := outcome.artifact:
            self._survey.revise(action, Whereabouts("hit", artifact))
            self._store.mark_used(artifact.digest)
            if (
                self._pusher
                and outcome.status != "fetched"
                and not self._pusher.remote.withholds(action.node)
            ):
                self._pusher.push(action.record(artifact), action.label, overwrite=outcome.reason == FORCED)
