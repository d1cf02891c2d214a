"""`jobs=N`: independent stages at once on this machine, as far as their memory fits the budget."""

import threading
from collections.abc import Iterator, Sequence
from queue import SimpleQueue

from pipeline.execution.builder import Builder
from pipeline.execution.preflight import available_memory
from pipeline.execution.runners import Job
from pipeline.execution.workers import Workers
from pipeline.graph.nodes import Node
from pipeline.workspace import Outcome, Workspace

CLEAN_UP_S = 2


class ParallelRunner:
    """A thread holds each job's lock and publishes it, and a worker process runs its stage."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._workers = Workers()
        self._builder = Builder(workspace.store, workspace.progress, self._workers.call)
        self._running: dict[Node, threading.Thread] = {}
        self._ended = SimpleQueue[tuple[Node, Outcome | Exception]]()

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Node, Outcome]]:
        machine = self._workspace.machine
        budget = machine.memory_gib * 2**30 if machine.memory_gib else available_memory()
        waiting = {job.node: job for job in jobs}
        while waiting or self._running:
            for node in list(waiting):
                if len(self._running) == machine.jobs:
                    break
                if not self._workspace.is_wanted(node):
                    del waiting[node]
                elif self._may_start(node, waiting, budget):
                    thread = threading.Thread(target=self._build, args=[waiting.pop(node)], daemon=True)
                    self._running[node] = thread
                    thread.start()
            if self._running:
                node, outcome = self._ended.get()
                del self._running[node]
                if isinstance(outcome, Exception):
                    raise outcome
                yield node, outcome

    def close(self) -> None:
        self._workers.close()
        for thread in self._running.values():
            thread.join(CLEAN_UP_S)

    def _may_start(self, node: Node, waiting: dict[Node, Job], budget: float) -> bool:
        """A job that is over the budget by itself runs alone."""
        if any(needed in waiting or needed in self._running for needed in node.needs):
            return False
        if node.task.exclusive and any(other.task.exclusive for other in self._running):
            return False
        return not self._running or sum(each.task.memory for each in (node, *self._running)) <= budget

    def _build(self, job: Job) -> None:
        try:
            self._ended.put((job.node, self._builder.build(job.node, job.reason, force=job.force)))
        except Exception as error:  # a bug of ours, which the main thread must not wait on for ever
            self._ended.put((job.node, error))
