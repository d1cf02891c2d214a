"""The checkpoint that a config names is opened once, and given to the engine as an outside input."""

import hashlib
import os
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pipeline.building.workspace import Workspace
from pipeline.config.stages import LOAD
from pipeline.engine.cache.catalogue import sections
from pipeline.engine.cache.index import LARGE_FILE
from pipeline.engine.cache.store import GENERATED, Store
from pipeline.engine.code import CodeReader
from pipeline.engine.execution.calls import import_stage
from pipeline.engine.keys import hash_of
from stages.errors import BuildError, StageError
from stages.lib.models.checkpoints.files import NO_ADAPTER
from stages.lib.models.checkpoints.folder import Checkpoint, Location, Memo
from stages.lib.models.checkpoints.opening import (
    MINIATURE_GENERATOR,
    Pins,
    open_checkpoint,
    open_miniature,
    with_adapter,
    without_adapter,
)
from stages.lib.settings import ModelConfig
from stages.progress import Progress
from stages.tasks import Code

SAMPLE = 2**16


@dataclass(frozen=True)
class CheckpointInput:
    value: Checkpoint
    model: ModelConfig
    counts_all: bool
    """Whether the small files count as well as the weights."""

    @property
    def digests(self) -> dict[str, dict[str, str]]:
        return {"files": self.value.files if self.counts_all else {}, "weights": self.value.portable_weights}

    def check_unchanged(self) -> None:
        self.value.check_unchanged()

    def open_again(self, store: Store) -> Self:
        theirs, model = self.value, self.model
        if model.source is not None:
            base = _exact_location(theirs.parts[0])
            model = replace(
                model,
                source=base.source,
                revision=base.revision,
                subfolder=base.subfolder,
                gguf_file=base.gguf_file,
            )
        for adapter in map(_exact_location, theirs.parts[1:]):
            model = replace(
                model,
                adapter=adapter.source,
                adapter_revision=adapter.revision,
                adapter_subfolder=adapter.subfolder,
            )
        own = open_model(model, store, CodeReader(store.index))
        if (own.files, own.weights) != (theirs.files, theirs.weights):
            raise StageError(
                f"{theirs.label} has other contents on the Ray node {os.uname().nodename}. "
                "Give a Hub id, or a folder that is the same on every node."
            )
        return replace(self, value=own)


def _exact_location(part: Checkpoint) -> Location:
    """Return a location that depends neither on the working folder nor on where a branch points."""
    if part.revision:
        return replace(part.location, revision=part.revision)
    return Location(str(part.root), gguf_file=part.gguf_file)


class Checkpoints:
    """Opens each of a sweep's checkpoints once. A branch means one commit for the whole sweep."""

    def __init__(self, workspace: Workspace, pins: Pins | None = None) -> None:
        self._workspace = workspace
        self._pins = dict(pins or {})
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

    def open_adapters(self, model: ModelConfig) -> dict[str, Checkpoint]:
        """Return the model with each of `model.adapters` laid over it."""
        return {name: self.open(model.with_adapter(name)) for name in model.adapters}

    def _open(self, model: ModelConfig) -> Checkpoint:
        workspace = self._workspace
        loads_here = workspace.remote is None and workspace.machine.jobs == 1
        then = workspace.stages[LOAD].run if loads_here else None
        checkpoint = open_model(model, workspace.store, workspace.code, self._pins, then)
        self._pins |= checkpoint.commits
        return checkpoint


def open_model(
    model: ModelConfig, store: Store, code: CodeReader, pins: Pins | None = None, then: str | None = None
) -> Checkpoint:
    """`then` is the function that runs if the checkpoint is new. It is imported while files are hashed."""
    importing = _ImportingMemo(store, then) if then else None
    memo: Memo = importing or store.index
    try:
        if model.source is None:
            base = _open_miniature(model, store, code)
        else:
            base = open_checkpoint(
                model.source,
                model.revision,
                memo,
                store.progress,
                subfolder=model.subfolder,
                gguf_file=model.gguf_file,
                pins=pins,
            )
        if not model.adapter:
            return base
        if model.adapter.lower() == NO_ADAPTER:
            return without_adapter(base)
        adapter = Location(model.adapter, model.adapter_revision, model.adapter_subfolder)
        return with_adapter(base, adapter, memo, store.progress, pins=pins)
    finally:
        if importing:
            importing.wait()


def _open_miniature(model: ModelConfig, store: Store, code: CodeReader) -> Checkpoint:
    assert model.miniature
    store.hold(GENERATED)
    arguments = model.miniature, model.seed, model.real_preset, store.generated
    generator = hash_of(code.sources(Code(MINIATURE_GENERATOR)))
    return open_miniature(*arguments, store.index, store.progress, generator=generator)


class _ImportingMemo:
    """Starts the import once it has to hash a large file that the cache cannot have a hit for."""

    def __init__(self, store: Store, reference: str) -> None:
        self._store, self._index = store, store.index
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
        """Return whether the cache is empty, or knows files of this name and size that all end differently.

        In doubt it is not: a copy of a known checkpoint hits, and must not wait for an import.
        """
        with path.open("rb") as file:
            name = f"endings:{path.name}:{file.seek(-SAMPLE, os.SEEK_END)}"
            ending = hashlib.sha256(file.read()).hexdigest()[:16]
        if ending in (known := self._index.get(name) or []):
            return False
        self._index.set(name, [*known, ending])
        return bool(known) or not sections(self._store)

    def _import(self) -> None:
        with suppress(Exception):  # The stage imports it again, and reports what goes wrong.
            import_stage(self._reference)
