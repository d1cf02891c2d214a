"""A Ray worker fetches an action's inputs from the remote, runs it, and pushes its artifact."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.engine.actions import Action, Outcome
from pipeline.engine.cache.remote import Remote, RemoteSettings
from pipeline.engine.cache.store import GENERATED, Store
from pipeline.engine.code import CodeReader
from pipeline.engine.execution.producer import Order, Producer
from pipeline.engine.nodes import Node
from pipeline.engine.reasons import differences
from stages.errors import BuildError, StageError
from stages.progress import Progress
from stages.user_cache import cache_root


@dataclass(frozen=True)
class WorkerReply:
    outcome: Outcome
    """It is `skipped` if the remote let the worker down."""
    notes: Sequence[str] = ()


class _Notes(Progress):
    def __init__(self) -> None:
        self.messages: list[str] = []

    def note(self, message: str) -> None:
        self.messages.append(message)


def work(order: Order, remote: RemoteSettings, drivers_root: Path | None, threads: int) -> WorkerReply:
    """The node's own $PIPELINE_CACHE comes before the driver's `cache.dir`."""
    os.environ["PIPELINE_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(threads)
    notes = _Notes()
    try:
        with closing(Store(cache_root(os.environ.get("PIPELINE_CACHE") or drivers_root), notes)) as store:
            store.hold(GENERATED)
            return WorkerReply(_build_and_push(order, store, Remote(remote, notes)), notes.messages)
    except BuildError as error:
        return WorkerReply(Outcome("failed", failure=error), notes.messages)


def _build_and_push(order: Order, store: Store, remote: Remote) -> Outcome:
    action, producer = order.action, Producer(store)
    _check_same_code(action.node, store)
    for manifest in action.artifacts.values():
        if not producer.copy(manifest, remote):
            return Outcome("skipped")
    outside = {name: given.open_again(store) for name, given in action.node.outside.items()}
    own = Action(replace(action.node, outside=outside), action.artifacts)
    outcome = producer.build(replace(order, action=own))
    if (built := outcome.manifest) is None:
        return outcome
    pushed = remote.push(own.record(built), store.root / built.path, own.label, overwrite=order.force)
    return outcome if pushed else Outcome("skipped")


def _check_same_code(node: Node, store: Store) -> None:
    """The key names the driver's code and tools, so nothing else may write under it."""
    if changes := differences(node.code_recipe, CodeReader(store.index).recipe(node.code), {}):
        raise StageError(
            f"The Ray node {os.uname().nodename} differs from this machine in what {node.label} runs: "
            f"{', '.join(changes)}. Install the same versions on every node."
        )
