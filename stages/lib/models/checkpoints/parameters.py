"""Read a model's parameters by transformers' names, however the checkpoint spells them."""

import json
import mmap
import os
import threading
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from stages.errors import InputError, StageError
from stages.lib.models.checkpoints.files import portable_name
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.checkpoints.pieces import Piece
from stages.progress import Progress
from stages.records import Record

_MAPPED_BYTES = 1 << 24


@dataclass(frozen=True)
class ParameterIndex(Record):
    """Says how each parameter is put together from a checkpoint's files. The load stage writes it."""

    FILE = "index.json"
    FORMAT = 3
    """No stage reads an earlier format, since the source that writes the index is in the load stage's key."""

    parameters: dict[str, Piece]
    draft_head: dict[str, Piece] = field(default_factory=dict)

    def encode(self) -> bytes:
        """Return JSON without indentation or copies, since a model's experts can be 300,000 tensors."""

        def as_object(piece: Any) -> dict[str, Any]:
            return {each.name: getattr(piece, each.name) for each in fields(piece)}

        document = {"format": self.FORMAT, "parameters": self.parameters, "draft_head": self.draft_head}
        return f"{json.dumps(document, default=as_object, separators=(',', ':'), sort_keys=True)}\n".encode()


class WeightFiles:
    """Reads spans of a checkpoint's weight files, from any thread. A file is fetched when first read."""

    def __init__(self, checkpoint: Checkpoint, progress: Progress) -> None:
        self._checkpoint, self._progress = checkpoint, progress
        self._files = {portable_name(name): name for name in checkpoint.weights}
        self._fetching = {name: threading.Lock() for name in self._files}

    def read_into(self, name: str, offset: int, out: np.ndarray, stride: int = 0) -> None:
        with self._fetching[name]:
            path = self._checkpoint.path(self._files[name], self._progress)
        read_span(path, offset, out, stride)


def read_span(path: Path, offset: int, out: np.ndarray, stride: int = 0) -> None:
    """Fill a contiguous array with the bytes at an offset of a file, as `ReadInto` describes."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            data = out.view(np.uint8)
            whole = _read_strided(file, data, stride) if stride else file.readinto(data.data) == out.nbytes
    except OSError as error:
        raise StageError(f"Cannot read {path}: {error.strerror}.") from error
    if not whole:
        raise StageError(f"{path} changed during the build. Build again once nothing writes to it.")


def _read_strided(file: BinaryIO, out: np.ndarray, stride: int) -> bool:
    """Copy rows that lie apart through short mappings, and return whether the file holds them all."""
    offset, step, width = file.tell(), max(1, _MAPPED_BYTES // stride), out.shape[1]
    if offset + (len(out) - 1) * stride + width > file.seek(0, os.SEEK_END):
        return False
    for first in range(0, len(out), step):
        rows, start = out[first : first + step], offset + first * stride
        lead = start % mmap.ALLOCATIONGRANULARITY
        length = lead + (len(rows) - 1) * stride + width
        with mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start - lead) as mapped:
            rows[...] = np.ndarray(rows.shape, np.uint8, mapped, lead, (stride, 1))
    return True


class Parameters:
    """Gives the parameters and persistent buffers of `stages.lib.models.architecture.empty_model`."""

    def __init__(self, model: Path, checkpoint: Checkpoint, progress: Progress) -> None:
        if not checkpoint.parts[0].weights:
            raise InputError(
                f"{checkpoint.label} has a config but no weights, which is enough only for `plan` and "
                "until=transform. Add model.safetensors or pytorch_model.bin, or their shards."
            )
        index = ParameterIndex.read(model)
        self._pieces = index.parameters | index.draft_head
        self.files = WeightFiles(checkpoint, progress)
        self.names = tuple(index.parameters)
        """Those of the model itself. A draft head's can be read too."""

    def piece(self, name: str) -> Piece:
        return self._pieces[name]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return the rows `start:stop` of the first axis in float32, in a new array."""
        return self._pieces[name].read(self.files.read_into, start, stop)
