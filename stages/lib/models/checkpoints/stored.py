"""What every piece of a parameter offers, and the plainest piece: a tensor as it lies in a file."""

import math
from dataclasses import dataclass
from typing import Protocol

import ml_dtypes
import numpy as np

from stages.lib.quantize.blocks import Blocks, Parts, Shape


class ReadInto(Protocol):
    def __call__(self, name: str, offset: int, out: np.ndarray, stride: int = 0, /) -> None:
        """Fill a contiguous array with the bytes at an offset of the named file.

        With a `stride`, the rows of a matrix start that many bytes apart in the file.
        """


DTYPES: dict[str, np.dtype] = {
    name: np.dtype(kind)
    for name, kind in {
        "F64": np.float64,
        "F32": np.float32,
        "F16": np.float16,
        "BF16": ml_dtypes.bfloat16,
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E5M2": ml_dtypes.float8_e5m2,
        "F8_E8M0": ml_dtypes.float8_e8m0fnu,
        "I64": np.int64,
        "I32": np.int32,
        "I16": np.int16,
        "I8": np.int8,
        "U8": np.uint8,
        "BOOL": np.bool_,
    }.items()
}
# Stored values are widened while they are still in the processor's cache.
BLOCK_ELEMENTS = 1 << 18
_DECODED_ELEMENTS = 1 << 20


class BasePiece:
    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def scheme(self) -> Blocks | None:
        """The scheme of the rows that `read_packed` gives, or None if the piece gives only dense rows."""
        return None

    @property
    def is_quantised(self) -> bool:
        """Whether any of the tensors that the piece is made from is stored quantised."""
        held = (field if isinstance(field, tuple) else (field,) for field in vars(self).values())
        return any(isinstance(item, BasePiece) and item.is_quantised for items in held for item in items)

    def column_order(self, read_into: ReadInto) -> np.ndarray:
        """Return the dense column of each packed one, for a scheme that is `reordered`."""
        raise NotImplementedError

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        """Write `len(out)` dense rows, from row `start` on."""
        raise NotImplementedError

    def read_packed(self, read_into: ReadInto, start: int, stop: int) -> Parts:
        """Return one or more rows of the first axis in the layout of `scheme`, with no second rounding."""
        raise NotImplementedError

    def read(self, read_into: ReadInto, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return the rows `start:stop` of the first axis in float32, in a new array."""
        start, stop, _ = slice(start, stop).indices(self.shape[0] if self.shape else 1)
        out = np.empty((max(stop - start, 0), *self.shape[1:]), np.float32)
        self.fill(out, start, read_into)
        return out if self.shape else out.reshape(())


@dataclass(frozen=True)
class Stored(BasePiece):
    """A tensor as it lies in a file."""

    file: str
    offset: int
    dtype: str
    dims: Shape

    @property
    def shape(self) -> Shape:
        return self.dims

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        if not out.flags.c_contiguous:
            out[...] = self.read(read_into, start, start + len(out))
            return
        dtype, flat = DTYPES[self.dtype], out.reshape(-1)
        offset = self.offset + start * math.prod(self.dims[1:]) * dtype.itemsize
        if dtype == np.float32:
            read_into(self.file, offset, flat)
            return
        buffer = np.empty(min(flat.size, BLOCK_ELEMENTS), dtype)
        for first in range(0, flat.size, BLOCK_ELEMENTS):
            stored = buffer[: flat.size - first]
            read_into(self.file, offset + first * dtype.itemsize, stored)
            _widen(stored, flat[first : first + len(stored)])

    def raw_rows(self, read_into: ReadInto, start: int, stop: int) -> np.ndarray:
        """Return some rows of the first axis in the stored type."""
        out = np.empty((stop - start, *self.dims[1:]), DTYPES[self.dtype])
        read_into(self.file, self.offset + start * math.prod(self.dims[1:]) * out.itemsize, out.reshape(-1))
        return out

    def raw_columns(self, read_into: ReadInto, start: int, stop: int) -> np.ndarray:
        """Return some columns of a matrix in the stored type."""
        rows, columns = self.dims
        if stop - start == columns:
            return self.raw_rows(read_into, 0, rows)
        out = np.empty((rows, stop - start), DTYPES[self.dtype])
        read_into(self.file, self.offset + start * out.itemsize, out, columns * out.itemsize)
        return out


def _widen(stored: np.ndarray, out: np.ndarray) -> None:
    if stored.itemsize == 1:
        values = np.arange(256, dtype=np.uint8).view(stored.dtype).astype(np.float32)
        np.take(values, stored.view(np.uint8), out=out, mode="wrap")
    elif stored.dtype == DTYPES["BF16"]:
        # This is over twice as fast as the cast, and gives the same bits.
        np.left_shift(stored.view(np.uint16), 16, out=out.view(np.uint32), dtype=np.uint32)
    else:
        np.copyto(out, stored, casting="unsafe")


class BlockPiece(BasePiece):
    """A piece that holds block-quantised values. Its dense rows are its packed rows, decoded."""

    @property
    def scheme(self) -> Blocks:
        raise NotImplementedError

    @property
    def is_quantised(self) -> bool:
        return True

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        step = max(1, _DECODED_ELEMENTS // math.prod(self.shape[1:]))
        order = (self.column_order(read_into),) if self.scheme.reordered else ()
        for first in range(0, len(out), step):
            rows = out[first : first + step]
            parts = self.read_packed(read_into, start + first, start + first + len(rows))
            rows[...] = self.scheme.decode((*parts, *order))
