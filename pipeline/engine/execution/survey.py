"""The survey looks ahead through a build as far as the caches know what each action gives."""

import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from pipeline.engine.actions import Action
from pipeline.engine.cache.manifest import Manifest
from pipeline.engine.cache.remote import Remote
from pipeline.engine.cache.store import Store
from pipeline.engine.cache.writing import left_alone
from pipeline.engine.nodes import Goal, Node
from stages.errors import BuildError, InputError

FORCED = "forced"


@dataclass(frozen=True)
class Whereabouts:
    """Says where an action's artifact can be had."""

    state: Literal["hit", "remote", "miss", "unknown"]
    """It is `unknown` if the node follows a miss, so that it has no key yet."""
    manifest: Manifest | None = None
    """For a miss, this is what the same recipe gave before."""
    reason: str | None = None
    """Why the artifact that the key leads to will not do."""
    obstacle: BuildError | None = None
    """Why the action must not run."""
    seconds: float = 0.0


@dataclass(frozen=True)
class Forecast:
    node: Node
    action: Action | None
    finding: Whereabouts
    is_spared: bool = False
    """Whether its artifact is absent, and all that is wanted of it can be had without it."""

    @property
    def must_run(self) -> bool:
        return self.finding.state in ("miss", "unknown") and not self.is_spared


class Survey:
    """Looks for each key once. Hits are held, so that gc cannot take them before they are used."""

    def __init__(
        self,
        store: Store,
        remote: Remote | None,
        forced: Collection[str] = (),
        pins: Mapping[str, Manifest] | None = None,
    ) -> None:
        """`pins` has the artifact to prefer for some keys, in place of whichever they lead to now."""
        self._store, self._remote = store, remote
        self._forced, self._pins = forced, pins or {}
        self._findings: dict[Action, Whereabouts] = {}
        self._actions: dict[tuple[Node, tuple[str, ...]], Action] = {}

    def forecast(self, goal: Goal, unknowable: Collection[Node] = ()) -> list[Forecast]:
        """Return a forecast for each of the goal's nodes, in their order."""
        known: dict[Node, Manifest] = {}
        forecasts = []
        for node in goal.all_nodes:
            if node in unknowable or not all(needed in known for needed in node.prerequisites):
                forecasts.append(Forecast(node, None, Whereabouts("unknown")))
                continue
            action = self._action(node, known)
            if action not in self._findings:
                self._findings[action] = self._find(action)
            forecasts.append(Forecast(node, action, finding := self._findings[action]))
            if finding.manifest:
                known[node] = finding.manifest
        spared = _spared(forecasts, goal.needs_every_artifact)
        return [replace(each, is_spared=True) if each.node in spared else each for each in forecasts]

    def revise(self, action: Action, finding: Whereabouts) -> None:
        """Say what is known of the action now."""
        self._findings[action] = finding

    def _action(self, node: Node, known: Mapping[Node, Manifest]) -> Action:
        identity = node, tuple(known[needed].digest for needed in node.prerequisites)
        if identity not in self._actions:
            self._actions[identity] = Action.of(node, known)
        return self._actions[identity]

    def _find(self, action: Action) -> Whereabouts:
        started = time.perf_counter()
        record = self._store.recipes.read(action.node.stage.name, action.key)
        recorded, pinned = record.manifest if record else None, self._pins.get(action.key)
        here = self._examine(recorded)
        if action.node.stage.shown_as in self._forced:
            return Whereabouts(
                "miss", reason=FORCED, obstacle=here.obstacle or self._in_use(action, recorded)
            )
        if pinned and pinned != recorded and pinned.folder == action.folder:
            if (found := self._examine(pinned)).state == "hit":
                return found
            if self._remote and self._remote.manifest(action.key):
                return Whereabouts("remote", pinned)
            if _is_private_step(
                action.node
            ):  # No remote has it, but its digest leads to what was made of it.
                return Whereabouts("miss", pinned)
        if here.state == "hit" or here.obstacle:
            return replace(here, seconds=time.perf_counter() - started)
        offered = self._remote and self._remote.manifest(action.key)
        return replace(here, state="remote", manifest=offered) if offered else here

    def _examine(self, manifest: Manifest | None) -> Whereabouts:
        if manifest is None:
            return Whereabouts("miss")
        self._store.hold(manifest.digest)
        condition, folder = self._store.examine(manifest.path), self._store.root / manifest.path
        if condition.state == "newer":
            obstacle = left_alone(folder, condition.problem)
            return Whereabouts("miss", reason=f"newer: {condition.problem}", obstacle=obstacle)
        if condition.state == "damaged":
            self._store.progress.note(f"{folder} is damaged: {condition.problem}. A build replaces it.")
            return Whereabouts("miss", manifest, f"damaged: {condition.problem}")
        return Whereabouts("hit" if condition.state == "whole" else "miss", manifest)

    def _in_use(self, action: Action, manifest: Manifest | None) -> InputError | None:
        if manifest is None or not self._store.is_open_here(manifest.path):
            return None
        return InputError(
            f"{action.node.stage.shown_as} cannot be forced, because this process has "
            f"{self._store.root / manifest.path} open. Close the program first."
        )


def _is_private_step(node: Node) -> bool:
    return node.is_private and node.stage.step_of is not None


def _spared(forecasts: Iterable[Forecast], needs_every_artifact: bool) -> set[Node]:
    """Return the absent nodes that a build can do without.

    One kind would only hold artifacts that stand alone, as a real QPC does. The other is a private inner
    step whose readers can all be had without running them.
    """
    dispensable, needed = set[Node](), set[Node]()
    for forecast in forecasts:
        node, finding = forecast.node, forecast.finding
        if finding.state == "hit" or finding.manifest is None or finding.reason:
            needed.add(node)
        if finding.state in ("miss", "unknown") or (needs_every_artifact and node.stage.reproducible):
            needed.update(node.prerequisites)
        needed.update(node.given((*node.stage.needs, *node.stage.extends)))
        if _is_private_step(node):
            dispensable.add(node)
        if node.parent:
            stands_alone = finding.manifest and node.stage.standalone_with in finding.manifest.files
            if stands_alone and not needs_every_artifact:
                dispensable.add(node.parent)
            elif not node.stage.step_of or _is_private_step(node.parent):
                needed.add(node.parent)
    return dispensable - needed
