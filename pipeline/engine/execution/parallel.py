"""With `jobs=N`, independent actions run at once on this machine, as far as their memory fits the budget."""

import threading
from queue import SimpleQueue

from pipeline.engine.actions import Action, Outcome
from pipeline.engine.cache.store import Store
from pipeline.engine.execution.producer import Order, Producer
from pipeline.engine.execution.workers import Workers

CLEAN_UP_S = 2


class ParallelRunner:
    """A thread holds each action's lock and publishes its artifact, and a worker process runs its stage."""

    def __init__(self, store: Store, jobs: int, memory: float) -> None:
        self._jobs, self._memory = jobs, memory
        self._workers = Workers()
        self._producer = Producer(store, self._workers.call)
        self._running: dict[Action, threading.Thread] = {}
        self._ended = SimpleQueue[tuple[Action, Outcome | Exception]]()

    def has_room(self, action: Action) -> bool:
        """An action that is over the budget by itself runs alone."""
        tasks = [each.node.task for each in (action, *self._running)]
        return not self._running or (
            len(tasks) <= self._jobs
            and sum(task.exclusive for task in tasks) <= 1
            and sum(task.memory for task in tasks) <= self._memory
        )

    def start(self, order: Order) -> None:
        thread = self._running[order.action] = threading.Thread(target=self._build, args=[order], daemon=True)
        thread.start()

    def wait(self) -> tuple[Action, Outcome]:
        action, outcome = self._ended.get()
        del self._running[action]
        if isinstance(outcome, Exception):
            raise outcome
        return action, outcome

    def close(self) -> None:
        self._workers.close()
        for thread in self._running.values():
            thread.join(CLEAN_UP_S)

    def _build(self, order: Order) -> None:
        try:
            self._ended.put((order.action, self._producer.build(order)))
        except Exception as error:  # It is a bug of ours, which the main thread must not wait on for ever.
            self._ended.put((order.action, error))
