"""Artifacts are pushed to the remote in the background, while later stages run."""

import threading
from pathlib import Path
from queue import SimpleQueue

from pipeline.engine.cache.recipes import RecipeRecord
from pipeline.engine.cache.remote import Remote


class Pusher:
    """Pushes in the order given. An interrupted build does not wait for it."""

    def __init__(self, remote: Remote, root: Path) -> None:
        self.remote, self._root = remote, root
        self._queue = SimpleQueue[tuple[RecipeRecord, str, bool] | None]()
        self._thread: threading.Thread | None = None

    def push(self, record: RecipeRecord, label: str, *, overwrite: bool) -> None:
        self._queue.put((record, label, overwrite))
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, daemon=True)
            self._thread.start()

    def finish(self) -> None:
        """Wait for all that has been given so far."""
        if self._thread is not None:
            self._queue.put(None)
            self._thread.join()
            self._thread = None

    def _work(self) -> None:
        for record, label, overwrite in iter(self._queue.get, None):
            self.remote.push(record, self._root / record.manifest.path, label, overwrite=overwrite)
