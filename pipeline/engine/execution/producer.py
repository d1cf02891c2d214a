"""The producer puts one action's artifact into the store, by running its stage or by fetching it."""

import contextlib
import json
import shutil
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from pipeline.engine.actions import Action, Outcome, Status
from pipeline.engine.cache.manifest import Manifest
from pipeline.engine.cache.remote import Remote
from pipeline.engine.cache.store import Store
from pipeline.engine.cache.writing import discard_damaged, list_files, publish, scratch
from pipeline.engine.execution.calls import Caller, Digests, StageCall, call_for, cannot_write
from pipeline.engine.keys import hash_of
from stages.errors import BuildError, StageError, ValidationError
from stages.progress import Progress
from stages.records import RecordError


@dataclass(frozen=True)
class Order:
    """Asks for an action to be run."""

    action: Action
    reason: str
    force: bool = False


class Producer:
    """The caller holds the artifacts that an action reads. What is produced is held by the store."""

    def __init__(self, store: Store, caller: Caller = StageCall.__call__) -> None:
        self._store, self._progress = store, store.progress
        self._caller = caller

    def build(self, order: Order) -> Outcome:
        """Run the stage, unless another process has done so by the time that this one has its turn."""
        action = order.action
        return self._fill(
            action,
            "built",
            order.reason,
            lambda out: self._run(action, out, f"Building {action.label}"),
            will_do=lambda stored: not order.force,
        )

    def fetch(self, action: Action, remote: Remote, manifest: Manifest) -> Outcome:
        """Fetch exactly this artifact. The outcome is `skipped` if the remote's copy is of no use."""

        def download(out: Path) -> Manifest | None:
            extended = {name: file for each in action.extended for name, file in each.files.items()}
            usable = extended.items() <= manifest.files.items() and (
                self._is_whole(manifest) or remote.download(action.key, manifest, out, action.label)
            )
            return manifest if usable else None

        return self._fill(action, "fetched", None, download, will_do=manifest.__eq__)

    def copy(self, manifest: Manifest, remote: Remote) -> bool:
        """Fetch an artifact by its content alone, unless it is here. Return whether it is here afterwards."""
        store, name = self._store, hash_of(["copy", manifest.digest])
        try:
            with store.turn(name, manifest.stage):
                if self._is_whole(manifest):
                    return True
                with scratch(store, manifest.folder, name) as out:
                    if fetched := remote.download(name, manifest, out, manifest.stage):
                        publish(store, out, manifest)
                return fetched
        except OSError as error:
            raise cannot_write(manifest.stage, store.root, error) from error

    def check(self, action: Action, stored: Manifest) -> None:
        """Run the action again beside its artifact, and raise if any file comes out differently."""
        try:
            with self._store.turn(action.key, action.label), self._scratch(action) as out:
                again = self._run(action, out, f"Building {action.label} again, to compare")
        except OSError as error:
            raise cannot_write(action.label, self._store.root, error) from error
        if names := stored.differing_files(again.files):
            raise StageError(
                f"{action.label} is not reproducible: a second build differs from "
                f"{self._store.root / stored.path} in {', '.join(names)}. "
                f"`--force {action.node.stage.shown_as}` replaces the stored one."
            )
        self._progress.note(f"Checked {action.label}: a second build has the same bytes.")

    def _fill(
        self,
        action: Action,
        status: Status,
        reason: str | None,
        write: Callable[[Path], Manifest | None],
        will_do: Callable[[Manifest], bool],
    ) -> Outcome:
        """`will_do` says whether the artifact that the key already leads to makes the work needless."""
        store, started = self._store, time.perf_counter()
        failure: BuildError
        try:
            with store.turn(action.key, action.label):
                record = store.recipes.read(action.node.stage.name, action.key)
                if record and will_do(record.manifest) and self._is_whole(record.manifest):
                    return Outcome("cached", record.manifest, time.perf_counter() - started)
                with self._scratch(action) as out:
                    if (manifest := write(out)) is None:
                        return Outcome("skipped")
                    publish(store, out, manifest, thorough=status == "built")
                store.recipes.write(action.record(manifest))
                if record and record.manifest != manifest:
                    discard_damaged(store, record.manifest)
            return Outcome(status, manifest, time.perf_counter() - started, reason)
        except OSError as error:
            failure = cannot_write(action.label, store.root, error)
        except BuildError as error:
            failure = error
        return Outcome("failed", None, time.perf_counter() - started, reason, failure)

    def _is_whole(self, manifest: Manifest) -> bool:
        self._store.hold(manifest.digest)
        return self._store.examine(manifest.path).state == "whole"

    def _scratch(self, action: Action) -> AbstractContextManager[Path]:
        return scratch(self._store, action.folder, action.key, action.extended)

    def _run(self, action: Action, out: Path, title: str) -> Manifest:
        try:
            with self._progress.task(title):
                digests = self._caller(call_for(action, self._store.root, out), self._progress)
        except BuildError as error:
            if kept := self._keep_evidence(action, out, error):
                error.args = ("\n".join([str(error), *(f"See {path}" for path in kept)]),)
            raise
        finally:
            for given in action.node.outside.values():  # After a failure, a change would be its cause.
                given.check_unchanged()
        return describe(action, out, digests, self._progress)

    def _keep_evidence(self, action: Action, out: Path, error: BuildError) -> list[Path]:
        """A failure is never cached, but its logs and its report stay until the next gc."""
        kept, logs = [], self._store.logs
        with contextlib.suppress(OSError):
            logs.mkdir(parents=True, exist_ok=True)
            for log in sorted(out.glob("*.log")):
                kept.append(Path(shutil.move(log, logs / f"{action.key}.{log.name}")))
            if isinstance(error, ValidationError) and error.report:
                report = logs / f"{action.key}.report.json"
                report.write_text(json.dumps(error.report, indent=1))
                kept.append(report)
        return kept


def describe(action: Action, out: Path, digests: Digests, progress: Progress) -> Manifest:
    """Return the manifest of what the action wrote. `digests` are those that it worked out while writing."""
    linked = {name: file.sha256 for each in action.extended for name, file in each.files.items()}
    node = action.node
    try:
        files, logs = list_files(out, action.label, {**linked, **digests}, progress)
        logs = tuple(sorted(set(logs).union(*(each.logs for each in action.extended))))  # Fetched or not.
        return Manifest(files, logs, node.stage.name, node.task.part, action.folder, action.needs)
    except RecordError as error:
        raise StageError(f"What {action.label} wrote cannot be stored: {error}.") from error
