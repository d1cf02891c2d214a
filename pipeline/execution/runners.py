"""What runs the stages that must be built, and the runner that does so in this process."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from pipeline.execution.builder import Builder
from pipeline.graph.nodes import Node
from pipeline.workspace import Outcome, Workspace


@dataclass(frozen=True)
class Job:
    node: Node
    reason: str
    force: bool


class Runner(Protocol):
    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Node, Outcome]]:
        """Outcomes as they come. `jobs` has each after those that it needs.

        The caller fails a node's members before it takes the next outcome, so a job that no living
        member has any more is left out.
        """


class SerialRunner:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._builder = Builder(workspace.store, workspace.progress)

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Node, Outcome]]:
        for job in jobs:
            if self._workspace.is_wanted(job.node):
                yield job.node, self._builder.build(job.node, job.reason, force=job.force)
