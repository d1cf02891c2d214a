"""How a parameter is put together from a checkpoint's bytes: a small tree of pieces, read by rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import ml_dtypes
import numpy as np

Shape = tuple[int, ...]
ReadInto = Callable[[str, int, np.ndarray], None]
"""Fills a contiguous array with the bytes at an offset of the named file."""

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
_BLOCK_ELEMENTS = 1 << 18


class Piece:
    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        """Write `len(out)` rows, from row `start` on."""
        raise NotImplementedError

    def read(self, read_into: ReadInto, start: int = 0, stop: int | None = None) -> np.ndarray:
        start, stop, _ = slice(start, stop).indices(self.shape[0] if self.shape else 1)
        out = np.empty((max(stop - start, 0), *self.shape[1:]), np.float32)
        self.fill(out, start, read_into)
        return out if self.shape else out.reshape(())


@dataclass(frozen=True)
class Stored(Piece):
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
        buffer = np.empty(min(flat.size, _BLOCK_ELEMENTS), dtype)
        for first in range(0, flat.size, _BLOCK_ELEMENTS):
            stored = buffer[: flat.size - first]
            read_into(self.file, offset + first * dtype.itemsize, stored)
            _widen(stored, flat[first : first + len(stored)])


def _widen(stored: np.ndarray, out: np.ndarray) -> None:
    if stored.itemsize == 1:
        values = np.arange(256, dtype=np.uint8).view(stored.dtype).astype(np.float32)
        np.take(values, stored.view(np.uint8), out=out, mode="wrap")
    elif stored.dtype == DTYPES["BF16"]:
        # Over twice as fast as the cast, to the same bits.
        np.left_shift(stored.view(np.uint16), 16, out=out.view(np.uint32), dtype=np.uint32)
    else:
        np.copyto(out, stored, casting="unsafe")


@dataclass(frozen=True)
class Scaled(Piece):
    """FP8 values times one scale for each block of the last two axes."""

    values: Piece
    scales: Piece
    block: tuple[int, int]

    @property
    def shape(self) -> Shape:
        return self.values.shape

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        self.values.fill(out, start, read_into)
        height, width = self.block
        grid = (math.ceil(self.shape[-2] / height), math.ceil(self.shape[-1] / width))
        scales = self.scales.read(read_into).reshape(-1, *grid)
        if out.ndim == 2:
            self._scale(out, start, scales[0])
        else:
            for index, matrix in enumerate(out, start):
                self._scale(matrix, 0, scales[index])

    def _scale(self, rows: np.ndarray, start: int, scales: np.ndarray) -> None:
        height, width = self.block
        for band in range(start // height, math.ceil((start + len(rows)) / height)):
            per_column = np.repeat(scales[band], width)[: rows.shape[1]]
            rows[max(band * height - start, 0) : (band + 1) * height - start] *= per_column


@dataclass(frozen=True)
class Rows(Piece):
    source: Piece
    start: int
    stop: int

    @property
    def shape(self) -> Shape:
        return (self.stop - self.start, *self.source.shape[1:])

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        self.source.fill(out, self.start + start, read_into)


@dataclass(frozen=True)
class Transposed(Piece):
    """The last two axes swapped."""

    source: Piece

    @property
    def shape(self) -> Shape:
        *leading, rows, columns = self.source.shape
        return (*leading, columns, rows)

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        if out.ndim > 2:
            for index, matrix in enumerate(out, start):
                matrix[...] = self.source.read(read_into, index, index + 1)[0].swapaxes(-1, -2)
            return
        step = max(1, _BLOCK_ELEMENTS // self.shape[0])
        for first in range(0, out.shape[1], step):
            band = self.source.read(read_into, first, first + step)
            out[:, first : first + step] = band[:, start : start + len(out)].T


@dataclass(frozen=True)
class Stacked(Piece):
    """Parts of one shape, along a new first axis."""

    parts: tuple[Piece, ...]

    @property
    def shape(self) -> Shape:
        return (len(self.parts), *self.parts[0].shape)

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        for part, row in zip(self.parts[start:], out, strict=False):
            part.fill(row, 0, read_into)


@dataclass(frozen=True)
class Joined(Piece):
    """Parts end to end along the first axis."""

    parts: tuple[Piece, ...]

    @property
    def shape(self) -> Shape:
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        for part in self.parts:
            rows = part.shape[0]
            first, last = max(start, 0), min(start + len(out), rows)
            if first < last:
                part.fill(out[first - start : last - start], first, read_into)
            start -= rows


_KINDS = {kind.__name__: kind for kind in (Stored, Scaled, Rows, Transposed, Stacked, Joined)}


def to_json(value: Any) -> Any:
    """A piece is `{kind: [field, ...]}`."""
    if type(value).__name__ in _KINDS:
        return {type(value).__name__: [to_json(getattr(value, field.name)) for field in fields(value)]}
    return [to_json(item) for item in value] if isinstance(value, tuple) else value


def from_json(value: Any) -> Any:
    if isinstance(value, dict):
        ((kind, arguments),) = value.items()
        return _KINDS[kind](*from_json(arguments))
    return tuple(from_json(item) for item in value) if isinstance(value, list) else value
