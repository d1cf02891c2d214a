"""One node into one store, under its build lock. The caller holds the use locks."""

import contextlib
import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from pipeline.cache.manifest import Manifest
from pipeline.cache.remote import Remote
from pipeline.cache.store import Store
from pipeline.execution.calls import Call, Caller, call_for, cannot_write
from pipeline.graph.nodes import Node
from pipeline.results import Status
from pipeline.workspace import Outcome
from stages.errors import BuildError, StageError, ValidationError
from stages.progress import Progress


class Builder:
    def __init__(self, store: Store, progress: Progress, caller: Caller = Call.__call__) -> None:
        self._store = store
        self._progress = progress
        self._caller = caller

    def build(self, node: Node, reason: str, *, force: bool = False) -> Outcome:
        """Run the stage, unless another process has done so by the time that this one has the lock."""
        return self._fill(node, "built", reason, force, lambda out: self._run(node, out, reason))

    def fetch(self, node: Node, remote: Remote, manifest: Manifest, *, force: bool = False) -> Outcome:
        """The outcome is `skipped` if the remote's copy is of no use."""

        def download(out: Path) -> Manifest | None:
            return manifest if remote.download(manifest, out, node.label) else None

        return self._fill(node, "fetched", None, force, download)

    def check(self, node: Node, stored: Manifest) -> None:
        """Build the node again beside its entry, and raise if any file comes out differently."""
        try:
            with self._turn(node), self._store.scratch(node.place) as out:
                again = self._run(node, out, "to compare")
        except OSError as error:
            raise cannot_write(node.label, self._store.root, error) from error
        if names := stored.differing_files(again.files):
            raise StageError(
                f"{node.label} is not reproducible: a second build differs from "
                f"{self._store.root / node.place} in {', '.join(names)}. "
                f"`--force {node.stage.name}` replaces the stored one."
            )
        self._progress.note(f"Checked {node.label}: a second build has the same bytes.")

    def _fill(
        self,
        node: Node,
        status: Status,
        reason: str | None,
        force: bool,
        write: Callable[[Path], Manifest | None],
    ) -> Outcome:
        store, started = self._store, time.perf_counter()
        failure: BuildError
        try:
            with self._turn(node):
                if not force and (found := store.look(node.place)).state == "hit":
                    return Outcome("cached", found.manifest, time.perf_counter() - started)
                with store.scratch(node.place) as out:
                    if (manifest := write(out)) is None:
                        return Outcome("skipped")
                    store.publish(out, node.place, manifest)
            return Outcome(status, manifest, time.perf_counter() - started, reason)
        except OSError as error:
            failure = cannot_write(node.label, store.root, error)
        except BuildError as error:
            failure = error
        return Outcome("failed", None, time.perf_counter() - started, reason, failure)

    def _turn(self, node: Node) -> contextlib.AbstractContextManager[object]:
        holder = f"another process that is writing {node.label} ({node.key})"
        return self._store.lock(node.key, "build").acquire(self._progress, holder, shared=False)

    def _run(self, node: Node, out: Path, reason: str) -> Manifest:
        try:
            with self._progress.task(f"Building {node.label} ({reason})"):
                digests = self._caller(call_for(node, self._store.root, out), self._progress)
        except BuildError as error:
            if kept := self._keep_evidence(node, out, error):
                error.args = ("\n".join([str(error), *(f"See {path}" for path in kept)]),)
            raise
        finally:
            # Also after a failure, of which this would be the cause.
            if node.stage.checkpoint != "none":
                node.checkpoint.check_unchanged()
        return self._store.describe(out, node.recipe, digests)

    def _keep_evidence(self, node: Node, out: Path, error: BuildError) -> list[Path]:
        """A failure is never cached, but its logs and its report stay until the next gc."""
        kept = []
        with contextlib.suppress(OSError):
            self._store.logs.mkdir(parents=True, exist_ok=True)
            for log in sorted(out.glob("*.log")):
                kept.append(Path(shutil.move(log, self._store.logs / f"{node.key}.{log.name}")))
            if isinstance(error, ValidationError) and error.report:
                report = self._store.logs / f"{node.key}.report.json"
                report.write_text(json.dumps(error.report, indent=1))
                kept.append(report)
        return kept
