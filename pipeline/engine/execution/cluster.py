"""With `executor=ray`, each action is a Ray task, and artifacts travel through the remote cache."""

import logging
import os
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline.engine.actions import Action, Outcome
from pipeline.engine.cache.pusher import Pusher
from pipeline.engine.cache.store import Store
from pipeline.engine.execution.cluster_node import WorkerReply, work
from pipeline.engine.execution.producer import Order, Producer
from pipeline.engine.execution.runners import SerialRunner
from stages.errors import BuildError, InputError, StageError, install_extra
from stages.tasks import Task

ATTEMPTS = 4
"""A task whose worker or node is lost is tried so often. One that runs out of memory is tried once."""
THREADS = 4
"""A task reserves and uses so many CPUs, or as many as the smallest node has."""
SHARE = 0.001
"""A task takes so much of a resource that only says where it can run."""
PATIENCE_S = 600
"""A task waits so long for a cluster that has no node to run it on, as while an autoscaler starts one."""
POLL_S = 1
START_ONE = (
    "Start one with `ray start --head`, or name one in RAY_ADDRESS. On one machine, jobs=N needs none."
)


@dataclass
class _Submitted:
    order: Order
    attempt: int
    last_placeable: float = field(default_factory=time.monotonic)
    shown: ExitStack = field(default_factory=ExitStack)


class RayRunner:
    def __init__(self, store: Store, pusher: Pusher, drivers_root: Path | None) -> None:
        """`drivers_root` is the cache folder for the nodes that name none of their own."""
        self._progress, self._pusher, self._remote = store.progress, pusher, pusher.remote
        self._drivers_root = drivers_root
        self._producer = Producer(store)
        self._here = SerialRunner(store)
        self._has_fallen_back = False
        self._ray: Any = None
        self._connection = ExitStack()
        self._submitted: dict[Any, _Submitted] = {}
        self._refused: list[tuple[Action, Outcome]] = []

    def has_room(self, action: Action) -> bool:
        return self._here.has_room(action)

    def start(self, order: Order) -> None:
        node = order.action.node
        if any(map(self._remote.withholds, [node, *node.prerequisites])):
            self._here.start(order)  # On another node, what it reads or writes would cross the remote.
            return
        self._pusher.finish()
        if not self._remote.writable:
            if not self._has_fallen_back:
                self._progress.note("Warning: without the remote cache, the stages run here, not on Ray.")
            self._has_fallen_back = True
            self._here.start(order)
            return
        self._connect()
        resource = node.task.resource
        if resource is None or resource in self._ray.cluster_resources():
            self._submit(order, attempt=1)
        else:
            self._refused.append((order.action, _failed(order, _no_node(order.action))))

    def wait(self) -> tuple[Action, Outcome]:
        while not self._refused:
            if not self._here.is_idle:
                return self._here.wait()
            ended, _ = self._ray.wait(list(self._submitted), timeout=POLL_S)
            if not ended:
                self._give_up_unplaceable()
                continue
            submitted = self._submitted.pop(ended[0])
            submitted.shown.close()
            if outcome := self._collect(ended[0], submitted):
                return submitted.order.action, outcome
        return self._refused.pop()

    def close(self) -> None:
        for task, submitted in self._submitted.items():
            self._ray.cancel(task)
            submitted.shown.close()
        self._connection.close()

    def _connect(self) -> None:
        if self._ray is not None:
            return
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")  # A try at a dead address takes 40 s.
        try:
            import ray
        except ImportError as error:
            raise InputError(f"executor=ray needs Ray. {install_extra('ray')}") from error
        self._ray = ray
        if ray.is_initialized():
            return
        if os.environ.get("RAY_ADDRESS") == "local":
            raise InputError(
                f"RAY_ADDRESS=local would start a cluster, which a build never does. {START_ONE}"
            )
        try:
            with self._progress.task("Connecting to Ray"):
                ray.init("auto", logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            cause = str(error).partition(". ")[0].rstrip(".")
            raise InputError(f"No Ray cluster answers ({cause}). {START_ONE}") from error
        self._connection.callback(ray.shutdown)

    def _nodes(self, task: Task | None = None) -> list[dict[str, float]]:
        """Return the resources of each living node that has a CPU, and whatever else the task asks for."""
        asked = {"CPU": 1.0, **(_resources(task) if task else {})}
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        return [has for has in nodes if all(has.get(name, 0) >= amount for name, amount in asked.items())]

    def _submit(self, order: Order, attempt: int) -> None:
        action, task = order.action, order.action.node.task
        threads = int(min([THREADS, *(has["CPU"] for has in self._nodes())])) if self._nodes() else 1
        able = self._nodes(task)
        if not able:
            self._progress.note(f"Waiting up to {PATIENCE_S} s for a Ray node that can run {action.label}.")
        function = self._ray.remote(work).options(
            name=f"{action.label} {action.key}",
            max_retries=0,  # With any, Ray would try a task that runs out of memory again without end.
            num_cpus=threads,
            memory=min(task.memory, int(max((has.get("memory", 0) for has in able), default=task.memory))),
            resources=_resources(task),
        )
        submitted = _Submitted(order, attempt)
        submitted.shown.enter_context(self._progress.task(f"Building {action.label} on Ray"))
        self._submitted[function.remote(order, self._remote.settings, self._drivers_root, threads)] = (
            submitted
        )

    def _give_up_unplaceable(self) -> None:
        for task, submitted in list(self._submitted.items()):
            order = submitted.order
            if self._nodes(order.action.node.task):
                submitted.last_placeable = time.monotonic()
            elif time.monotonic() - submitted.last_placeable > PATIENCE_S:
                self._ray.cancel(task)
                self._submitted.pop(task).shown.close()
                self._refused.append((order.action, _failed(order, _no_node(order.action))))

    def _collect(self, task: Any, submitted: _Submitted) -> Outcome | None:
        """Return the task's outcome, or None if it has been submitted again."""
        order, errors = submitted.order, self._ray.exceptions
        label = order.action.label
        try:
            answer: WorkerReply = self._ray.get(task)
        except errors.OutOfMemoryError:
            cause = f"Ray killed {label} because its node ran out of memory. `plan` shows what it needs."
            return _failed(order, StageError(cause))
        except errors.RayError as error:
            if not isinstance(error, errors.RayTaskError) and submitted.attempt < ATTEMPTS:
                self._submit(order, submitted.attempt + 1)
                return None
            cause = str(error).strip().splitlines()[-1]
            return _failed(order, StageError(f"Ray could not run {label}: {cause}"))
        for note in answer.notes:
            self._progress.note(note)
        if answer.outcome.failure:
            return answer.outcome
        if manifest := answer.outcome.manifest:
            fetched = self._producer.fetch(order.action, self._remote, manifest)
            if fetched.status != "skipped":
                return (
                    fetched
                    if fetched.failure
                    else replace(answer.outcome, status="built", reason=order.reason)
                )
        self._progress.note(f"Warning: {label} did not come through the remote cache, so it is built here.")
        return self._producer.build(order)


def _resources(task: Task) -> dict[str, float]:
    return {task.resource: 1 if task.exclusive else SHARE} if task.resource else {}


def _failed(order: Order, error: BuildError) -> Outcome:
    return Outcome("failed", reason=order.reason, failure=error)


def _no_node(action: Action) -> InputError:
    if (name := action.node.task.resource) is None:
        return InputError(f"No Ray node has a CPU to run {action.label} on. Start one with `ray start`.")
    return InputError(
        f"{action.label} needs a Ray node that has a CPU and declares {name}, and none does. "
        f"""Start one with `ray start --resources='{{"{name}": 1}}'`."""
    )
