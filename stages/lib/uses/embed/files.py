"""Writes vectors to a file as they come. The file appears whole, or an older one stays."""

import os
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import numpy as np

from stages.errors import InputError, install_extra
from stages.lib.uses.embed.program import Embeddings

Pieces = Iterable[tuple[list[str], Embeddings]]


def check_destination(path: Path) -> None:
    """Refuse now what `write_vectors` would refuse after a build."""
    if path.suffix.lower() not in (".npy", ".parquet"):
        raise InputError(f"--out {path} must end in .npy or .parquet, which picks its format.")
    if path.suffix.lower() == ".parquet" and find_spec("pyarrow") is None:
        raise InputError(f"{path} needs pyarrow. {install_extra('parquet')}")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if (path.exists() and not path.is_file()) or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"--out {path} cannot be written. Give the path of a file, in a folder of yours.")


def write_vectors(path: Path, pieces: Pieces, dimensions: int) -> None:
    """Write a row for each text, in their order."""
    target, write = path.resolve(), _write_npy if path.suffix.lower() == ".npy" else _write_parquet
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".embedding-", dir=target.parent) as folder:
        with (draft := Path(folder, "draft")).open("wb") as file:
            write(file, pieces, dimensions)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)


def _write_npy(file: BinaryIO, pieces: Pieces, dimensions: int) -> None:
    """NumPy leaves room in a header for the number of rows to grow, so it is written again at the end."""

    def write_header(rows: int) -> None:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, dimensions)}
        np.lib.format.write_array_header_1_0(file, header)

    write_header(rows := 0)
    for texts, result in pieces:
        file.write(result.vectors.astype("<f4").tobytes())
        rows += len(texts)
    file.seek(0)
    write_header(rows)


def _write_parquet(file: BinaryIO, pieces: Pieces, dimensions: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    vector = pa.list_(pa.float32(), dimensions)
    schema = pa.schema({"text": pa.string(), "embedding": vector, "truncated": pa.bool_()})
    with pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for texts, result in pieces:
            vectors = pa.FixedSizeListArray.from_arrays(result.vectors.ravel(), dimensions)
            writer.write_table(
                pa.table([texts, vectors, np.isin(range(len(texts)), result.truncated)], schema=schema)
            )
