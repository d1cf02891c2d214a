"""Shows a GGUF checkpoint to the rest of the load stage as one that transformers saved."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from stages.errors import InputError
from stages.lib.models.checkpoints.files import CONFIG, portable_name
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.checkpoints.opening import adapted
from stages.lib.models.checkpoints.pieces import Piece
from stages.load.gguf.config import read_config
from stages.load.gguf.header import read_header
from stages.load.gguf.tensors import original_tensors
from stages.load.gguf.tokenizer import text_files
from stages.progress import Progress


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    """Its small files are written from the metadata, and its weights stay where they are."""

    source: Checkpoint
    written: Path
    tensors: dict[str, Piece]
    """They have transformers' names and layouts."""

    def path(self, name: str, progress: Progress) -> Path:
        return self.written / name if name in self.files else self.source.path(name, progress)


@contextmanager
def with_small_files(checkpoint: Checkpoint, progress: Progress) -> Iterator[Checkpoint]:
    """Yield a checkpoint that has a config and a tokenizer as files. Only one in GGUF needs them written."""
    base, *adapters = checkpoint.parts
    if not base.gguf_file:
        yield checkpoint
        return
    with TemporaryDirectory() as folder:
        base = _translated(base, Path(folder), progress)
        try:
            yield adapted(base, *adapters) if adapters else base
        except InputError as error:
            if CONFIG not in str(error):
                raise
            raise type(error)(f"{error} In {base.label}, the GGUF metadata stands for {CONFIG}.") from error


def _translated(source: Checkpoint, folder: Path, progress: Progress) -> GgufCheckpoint:
    files = {portable_name(name): name for name in source.weights}

    def peek_into(name: str, offset: int, out: np.ndarray, stride: int = 0) -> None:
        out.view(np.uint8).data[:] = source.peek(files[name], offset, out.nbytes, progress)

    with progress.task("Reading the GGUF metadata"):
        header = read_header(source, progress)
        config = read_config(header, peek_into)
        tensors, digests = original_tensors(header, config), {}
        for name, document in ({CONFIG: config} | text_files(header)).items():
            (folder / name).write_bytes(data := json.dumps(document, ensure_ascii=False).encode())
            digests[name] = hashlib.sha256(data).hexdigest()
    own = {field.name: getattr(source, field.name) for field in fields(Checkpoint)}
    own["files"] = digests
    return GgufCheckpoint(**own, source=source, written=folder, tensors=tensors)
