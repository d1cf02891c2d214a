"""`executor=ray`: each job is a Ray task, and artifacts travel through the remote cache.

Ray orders the tasks, places them by their resources, and retries one whose worker is lost.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

from pipeline.cache.collection import MINIATURES
from pipeline.cache.reasons import differences
from pipeline.cache.remote import Remote
from pipeline.cache.store import Store
from pipeline.execution.builder import Builder
from pipeline.execution.checkpoints import open_model
from pipeline.execution.runners import Job, SerialRunner
from pipeline.execution.sharing import Pusher
from pipeline.graph.code import Code
from pipeline.graph.nodes import Node
from pipeline.workspace import Outcome, Workspace
from stages.errors import BuildError, InputError, StageError
from stages.lib.models.checkpoints.opening import Checkpoint
from stages.lib.settings import CacheConfig
from stages.progress import Progress

RETRIES = 3
SHARE = 0.001
"""What a task takes of a resource that only says where it can run."""


@dataclass(frozen=True)
class _Report:
    outcome: Outcome
    """`skipped` if the remote cache let the worker down, or a task before it had no result."""
    notes: Sequence[str] = ()


class RayRunner:
    def __init__(self, workspace: Workspace, pusher: Pusher) -> None:
        assert workspace.remote
        self._workspace, self._remote, self._pusher = workspace, workspace.remote, pusher
        self._builder = Builder(workspace.store, workspace.progress)
        self._ray: Any = None
        self._connection = ExitStack()
        self._tasks: dict[Node, Any] = {}

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Node, Outcome]]:
        if not jobs:
            return
        self._pusher.finish()
        if not self._remote.writable:
            self._workspace.progress.note(
                "Warning: without the remote cache, the stages run here, not on Ray."
            )
            yield from SerialRunner(self._workspace).run(jobs)
            return
        self._connect()
        for job in jobs:
            if error := self._absent_resource(job.node):
                yield job.node, Outcome("failed", failure=error)
        for job in jobs:
            if self._workspace.is_wanted(job.node):
                self._tasks[job.node] = self._submit(job)
        for job in jobs:
            if self._workspace.is_wanted(job.node):
                yield job.node, self._collect(job)

    def close(self) -> None:
        for task in self._tasks.values():
            self._ray.cancel(task)
        self._connection.close()

    def _connect(self) -> None:
        if self._ray is not None:
            return
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")  # A try at a dead address takes 40 s.
        try:
            import ray
        except ImportError as error:
            raise InputError("executor=ray needs Ray. Install the extra: pip install '.[ray]'.") from error
        self._ray = ray
        if ray.is_initialized():
            return
        try:
            with self._workspace.progress.task("Connecting to Ray"):
                ray.init("auto", logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(
                f"No Ray cluster answers ({str(error).partition('. ')[0].rstrip('.')}). Start one with "
                "`ray start --head`, or name one in RAY_ADDRESS. On one machine, jobs=N needs none."
            ) from error
        self._connection.callback(ray.shutdown)

    def _absent_resource(self, node: Node) -> InputError | None:
        """Ray would wait for ever for a node that has it."""
        name = node.task.resource
        if name is None or name in self._ray.cluster_resources():
            return None
        return InputError(
            f"{node.label} needs a Ray node that declares {name}, and none does. "
            f"""Start one with `ray start --resources='{{"{name}": 1}}'`."""
        )

    def _submit(self, job: Job) -> Any:
        task = job.node.task
        able = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        able = [has for has in able if "CPU" in has and (task.resource is None or task.resource in has)]
        remote_function = self._ray.remote(_work).options(
            name=f"{job.node.label} {job.node.key}",
            max_retries=RETRIES,
            memory=min(task.memory, int(max((has.get("memory", 0) for has in able), default=task.memory))),
            resources={task.resource: 1 if task.exclusive else SHARE} if task.resource else {},
        )
        cache = replace(self._workspace.machine.cache, remote=self._remote.url)
        if cache.dir:
            cache = replace(cache, dir=str(cache.root))
        earlier = [self._tasks[needed] for needed in job.node.needs if needed in self._tasks]
        return remote_function.remote(job, cache, *earlier)

    def _collect(self, job: Job) -> Outcome:
        node, progress = job.node, self._workspace.progress
        try:
            with progress.task(f"Building {node.label} on Ray ({job.reason})"):
                report: _Report = self._ray.get(self._tasks[node])
        except self._ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            return Outcome("failed", failure=StageError(f"Ray could not run {node.label}: {cause}"))
        for note in report.notes:
            progress.note(note)
        if report.outcome.failure:
            return report.outcome
        if report.outcome.manifest and (pushed := self._remote.manifest(node.recipe)):
            fetched = self._builder.fetch(node, self._remote, pushed, force=job.force)
            if fetched.status != "skipped":
                return (
                    fetched
                    if fetched.failure
                    else Outcome("built", fetched.manifest, report.outcome.seconds, job.reason)
                )
        progress.note(f"Warning: {node.label} did not come through the remote cache, so it is built here.")
        return self._builder.build(node, job.reason, force=job.force)


class _Notes(Progress):
    def __init__(self) -> None:
        self.messages: list[str] = []

    def note(self, message: str) -> None:
        self.messages.append(message)


def _work(job: Job, cache: CacheConfig, *earlier: _Report) -> _Report:
    """What a Ray worker runs. Its node's own $PIPELINE_CACHE comes before the driver's cache.dir."""
    if any(report.outcome.manifest is None for report in earlier):
        return _Report(Outcome("skipped"))
    notes = _Notes()
    root = replace(cache, dir=os.environ.get("PIPELINE_CACHE") or cache.dir).root
    try:
        with closing(Store(root, notes)) as store, ExitStack() as locks:
            for key in (MINIATURES, *sorted(node.key for node in (job.node, *job.node.needs))):
                locks.enter_context(store.lock(key, "use").acquire(notes, "gc to finish", shared=True))
            return _Report(_build_and_push(job, store, Remote(cache, notes), notes), notes.messages)
    except BuildError as error:
        return _Report(Outcome("failed", failure=error), notes.messages)


def _build_and_push(job: Job, store: Store, remote: Remote, progress: Progress) -> Outcome:
    node, builder = job.node, Builder(store, progress)
    _check_same_code(node, store)
    for needed in node.needs:
        if store.look(needed.place).state != "hit":
            manifest = remote.manifest(needed.recipe)
            if manifest is None or (fetched := builder.fetch(needed, remote, manifest)).status == "skipped":
                return Outcome("skipped")
            if fetched.failure:
                return fetched
    if node.stage.checkpoint != "none":
        node = replace(node, checkpoint=_open_again(node, store, progress))
    outcome = builder.build(node, job.reason, force=job.force)
    if outcome.manifest and not remote.push(
        outcome.manifest, store.root / node.place, node.label, replace=job.force
    ):
        return Outcome("skipped")
    return outcome


def _check_same_code(node: Node, store: Store) -> None:
    """The key names the driver's code and tools, so nothing else may write under it."""
    code = Code(store.index)
    own = {"tools": code.tools(node.stage), "sources": code.sources(node.stage, node.request.target_name)}
    if changes := differences(node.recipe, node.recipe | own):
        raise StageError(
            f"The Ray node {os.uname().nodename} differs from this machine in what {node.label} runs: "
            f"{', '.join(changes)}. Install the same versions on every node."
        )


def _open_again(node: Node, store: Store, progress: Progress) -> Checkpoint:
    theirs, model = node.checkpoint, node.request.config.model
    if model.source is not None:
        model = replace(model, source=model.source if theirs.revision else str(theirs.root))
    own = open_model(replace(model, revision=theirs.revision), store, progress)
    if (own.files, own.weights) != (theirs.files, theirs.weights):
        raise StageError(
            f"{theirs.label} has other contents on the Ray node {os.uname().nodename}. "
            "Give a Hub id, or a folder that is the same on every node."
        )
    return own
