"""Read a model's parameters by transformers' names, however the checkpoint spells them."""

import json
import threading
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from stages.errors import InputError, StageError
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.checkpoints.pieces import Piece, Shape, from_json, to_json
from stages.progress import Progress
from stages.records import FORMAT

INDEX_FILE = "index.json"


def write_index(model: Path, pieces: Mapping[str, Piece]) -> None:
    index = {"format": FORMAT, "parameters": {name: to_json(piece) for name, piece in pieces.items()}}
    (model / INDEX_FILE).write_bytes(json.dumps(index, separators=(",", ":"), sort_keys=True).encode())


class WeightFiles:
    """Reads spans of a checkpoint's weight files, from any thread. A file is fetched when first read."""

    def __init__(self, checkpoint: Checkpoint, progress: Progress) -> None:
        self._checkpoint, self._progress = checkpoint, progress
        self._fetching = {name: threading.Lock() for name in checkpoint.weights}

    def read_into(self, name: str, offset: int, out: np.ndarray) -> None:
        with self._fetching[name]:
            path = self._checkpoint.path(name, self._progress)
        try:
            with path.open("rb") as file:
                file.seek(offset)
                whole = file.readinto(out.view(np.uint8).data) == out.nbytes
        except OSError as error:
            raise StageError(f"Cannot read {path}: {error.strerror}.") from error
        if not whole:
            raise StageError(f"{path} changed during the build. Build again once nothing writes to it.")


class Parameters:
    """The parameters and persistent buffers of `stages.lib.models.architecture.empty_model`, in float32."""

    def __init__(self, model: Path, checkpoint: Checkpoint, progress: Progress) -> None:
        if not checkpoint.weights:
            raise InputError(
                f"{checkpoint.label} has a config but no weights, which is enough only for `plan` and "
                "until=transform. Add model.safetensors or pytorch_model.bin, or their shards."
            )
        index = json.loads((model / INDEX_FILE).read_bytes())["parameters"]
        self._pieces: dict[str, Piece] = {name: from_json(piece) for name, piece in index.items()}
        self._files = WeightFiles(checkpoint, progress)
        self.names = tuple(self._pieces)

    def shape(self, name: str) -> Shape:
        return self._pieces[name].shape

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Rows `start:stop` of the first axis, in a new array."""
        return self._pieces[name].read(self._files.read_into, start, stop)
