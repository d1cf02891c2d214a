"""Open the checkpoint that a config names."""

import hashlib
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.cache.catalogue import subfolders
from pipeline.cache.collection import MINIATURES
from pipeline.cache.index import LARGE_FILE
from pipeline.cache.store import STATE, Store
from pipeline.execution.calls import import_stage
from pipeline.graph.code import Code
from pipeline.graph.declaration import LOAD
from pipeline.graph.keys import key_of
from pipeline.workspace import Workspace
from stages.errors import BuildError
from stages.lib.models.checkpoints.opening import (
    MINIATURE_GENERATOR,
    Checkpoint,
    open_checkpoint,
    open_miniature,
)
from stages.lib.settings import ModelConfig
from stages.progress import Progress

SAMPLE = 2**16


class Checkpoints:
    """Opens each of a sweep's checkpoints once."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._opened: dict[ModelConfig, Checkpoint | BuildError] = {}

    def open(self, model: ModelConfig) -> Checkpoint:
        if model not in self._opened:
            try:
                self._opened[model] = self._open(model)
            except BuildError as error:
                self._opened[model] = error
        if isinstance(opened := self._opened[model], BuildError):
            raise opened
        return opened

    def _open(self, model: ModelConfig) -> Checkpoint:
        workspace = self._workspace
        store, progress = workspace.store, workspace.progress
        if model.source is None:
            workspace.locks.enter_context(store.lock(MINIATURES, "use").acquire(progress, "gc", shared=True))
        loads_here = workspace.remote is None and workspace.machine.jobs == 1
        return open_model(model, store, progress, workspace.stages[LOAD].run if loads_here else None)


def open_model(model: ModelConfig, store: Store, progress: Progress, then: str | None = None) -> Checkpoint:
    """`then` is the function that will run if the checkpoint is new. It is imported while files are hashed.

    For a miniature, the caller holds the lock that keeps gc from the store's miniatures.
    """
    if model.source is None:
        assert model.miniature
        arguments = model.miniature, model.seed, model.real_preset, store.miniatures
        generator = key_of(Code(store.index).closure(*MINIATURE_GENERATOR))
        return open_miniature(*arguments, store.index, progress, generator=generator)
    if then is None:
        return open_checkpoint(model.source, model.revision, store.index, progress)
    memo = _ImportingMemo(store, then)
    try:
        return open_checkpoint(model.source, model.revision, memo, progress)
    finally:
        memo.wait()


class _ImportingMemo:
    """Starts the import once it has to hash a large file that the cache cannot have a hit for."""

    def __init__(self, store: Store, reference: str) -> None:
        self._root, self._index = store.root, store.index
        self._reference = reference
        self._importer = threading.Thread(target=self._import, daemon=True)
        self._once = threading.Lock()

    def get(self, key: str) -> Any | None:
        return self._index.get(key)

    def set(self, key: str, value: Any) -> None:
        self._index.set(key, value)

    def file_digest(self, path: Path, progress: Progress) -> str:
        if digest := self._index.known_digest(path):
            return digest
        if path.stat().st_size >= LARGE_FILE and self._is_new(path) and self._once.acquire(blocking=False):
            self._importer.start()
        return self._index.fresh_digest(path, progress)

    def wait(self) -> None:
        if self._importer.is_alive():
            self._importer.join()

    def _is_new(self, path: Path) -> bool:
        """Whether the cache is empty, or knows files of this name and size that all end differently.

        In doubt it is not: a copy of a known checkpoint hits, and must not wait for an import.
        """
        with path.open("rb") as file:
            name = f"endings:{path.name}:{file.seek(-SAMPLE, os.SEEK_END)}"
            ending = hashlib.sha256(file.read()).hexdigest()[:16]
        if ending in (known := self._index.get(name) or []):
            return False
        self._index.set(name, [*known, ending])
        return bool(known) or set(subfolders(self._root)) <= {STATE}

    def _import(self) -> None:
        with suppress(Exception):  # the stage imports it again, and reports what goes wrong
            import_stage(self._reference)
