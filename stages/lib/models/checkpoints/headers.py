"""Finds every tensor that a checkpoint stores, from its files' headers alone."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from stages.errors import InputError, UnsupportedError
from stages.lib.models.checkpoints.documents import MAX_TABLE_BYTES, parse_document, read_document
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.checkpoints.pieces import Piece
from stages.lib.models.checkpoints.stored import DTYPES, Stored
from stages.lib.models.checkpoints.torch_archive import read_archive
from stages.lib.sizes import format_size
from stages.progress import Progress


class StoredTensors(NamedTuple):
    pieces: dict[str, Piece]
    """Where each tensor lies, by the name under which it is stored."""
    duplicates: list[str]
    """The tensors that several shards hold. The piece is that of the shard which the index names."""


def stored_tensors(checkpoint: Checkpoint, progress: Progress) -> StoredTensors:
    """Return the tensors of a base model, or of an adapter alone."""

    def read(file: str) -> dict[str, Piece]:
        if file.endswith(".bin"):
            return read_archive(checkpoint.path(file, progress))
        return _read_safetensors(checkpoint, file, progress)

    files = sorted(checkpoint.weights)
    copies: dict[str, dict[str, Piece]] = {}
    with progress.task("Reading tensor headers", len(files)) as advance, ThreadPoolExecutor(8) as pool:
        for file, found in zip(files, pool.map(read, files), strict=True):
            folder = file.rpartition("/")[0]  # A module with a folder of its own is named after it.
            for name, piece in found.items():
                copies.setdefault(f"{folder}.{name}" if folder else name, {})[file] = piece
            advance(1)
    pieces = {name: next(iter(by_file.values())) for name, by_file in copies.items()}
    duplicates = sorted(name for name, by_file in copies.items() if len(by_file) > 1)
    listed = _weight_map(checkpoint, progress) if duplicates else {}
    for name in duplicates:
        if (file := str(listed.get(name))) not in copies[name]:
            raise InputError(
                f"{checkpoint.label} stores {name[:200]} in {' and in '.join(copies[name])}, and its index "
                "names neither. Download or save the checkpoint again."
            )
        pieces[name] = copies[name][file]
    return StoredTensors(pieces, duplicates)


def _weight_map(checkpoint: Checkpoint, progress: Progress) -> dict[str, Any]:
    index = next(name for name in checkpoint.files if name.endswith(".index.json"))
    return dict(read_document(checkpoint.path(index, progress), MAX_TABLE_BYTES)["weight_map"])


def _read_safetensors(checkpoint: Checkpoint, file: str, progress: Progress) -> dict[str, Piece]:
    where, size = f"{file} of {checkpoint.label}", checkpoint.sizes[file]
    length = int.from_bytes(checkpoint.peek(file, 0, 8, progress), "little")
    if not 0 < length <= min(size - 8, MAX_TABLE_BYTES):
        raise InputError(
            f"{where} is not a safetensors file: it has {size:,} bytes and claims a header of {length:,} "
            f"(the limit is {format_size(MAX_TABLE_BYTES)}). Download it again."
        )
    header = parse_document(checkpoint.peek(file, 8, length, progress), f"The header of {where}")
    header.pop("__metadata__", None)
    tensors: dict[str, Piece] = {}
    reached = 0
    entries = {name: _entry(f"{name[:200]} in {where}", entry) for name, entry in header.items()}
    for name, (begin, end, dtype, shape) in sorted(entries.items(), key=lambda item: item[1]):
        if begin < reached:
            raise InputError(f"{name} overlaps another tensor in {where}. Download it again.")
        tensors[name], reached = Stored(file, 8 + length + begin, dtype, shape), end
    if (needed := 8 + length + reached) > size:
        raise InputError(f"{where} is cut short: it has {size:,} of {needed:,} bytes. Download it again.")
    return tensors


def _entry(where: str, entry: Any) -> tuple[int, int, str, tuple[int, ...]]:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if len(
            shape
        ) <= 8 and all(type(number) is int and number >= 0 for number in (begin, end, *shape)):
            if dtype not in DTYPES:
                raise UnsupportedError(f"{where} has the dtype {dtype[:20]}. Use the unquantised checkpoint.")
            if end - begin == math.prod(shape) * DTYPES[dtype].itemsize:
                return begin, end, dtype, tuple(shape)
    raise InputError(f"The header entry of {where} is damaged. Download the file again.")
