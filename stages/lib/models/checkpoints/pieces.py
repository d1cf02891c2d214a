"""How a parameter is put together from a checkpoint's bytes: a small tree of pieces, read by rows.

Every piece gives dense float32 rows. One that holds block-quantised values also gives them still packed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from stages.lib.quantize.blocks import Blocks, Parts, Shape

ReadInto = Callable[[str, int, np.ndarray], None]
"""Such a function fills a contiguous array with the bytes at an offset of the named file."""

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


class _Piece:
    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def scheme(self) -> Blocks | None:
        """The scheme of the rows that `read_packed` gives, or None if the piece gives only dense rows."""
        return None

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
class Stored(_Piece):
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

    def read_bytes(self, read_into: ReadInto, start: int, stop: int) -> np.ndarray:
        """Return some rows of a tensor of type U8 as they are stored."""
        out = np.empty((stop - start, *self.dims[1:]), np.uint8)
        read_into(self.file, self.offset + start * math.prod(self.dims[1:]), out.reshape(-1))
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


@dataclass(frozen=True)
class Scaled(_Piece):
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
class Packed(_Piece):
    """A matrix, or a stack of them, that lies in a file in the layout of a block scheme."""

    blocks: Blocks
    quantised: Stored
    scales: Piece
    zero_points: Stored | None = None

    def __post_init__(self) -> None:
        tensors = [self.quantised, self.scales, *filter(None, [self.zero_points])]
        if (
            len(self.scales.shape) < 2
            or [tensor.shape for tensor in tensors] != [s for _, s in self.blocks.layout(self.shape).values()]
            or any(tensor and tensor.dtype != "U8" for tensor in (self.quantised, self.zero_points))
        ):
            raise ValueError(f"its tensors do not have the shapes and types of {self.blocks}")

    @property
    def shape(self) -> Shape:
        return (*self.scales.shape[:-1], self.scales.shape[-1] * self.blocks.size)

    @property
    def scheme(self) -> Blocks:
        return self.blocks

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        step = max(1, _BLOCK_ELEMENTS // math.prod(self.shape[1:]))
        for first in range(0, len(out), step):
            rows = out[first : first + step]
            parts = self.read_packed(read_into, start + first, start + first + len(rows))
            rows[...] = self.blocks.decode(parts)

    def read_packed(self, read_into: ReadInto, start: int, stop: int) -> Parts:
        scales = self.scales.read(read_into, start, stop).astype(self.blocks.scale_type, copy=False)
        parts = self.quantised.read_bytes(read_into, start, stop), scales
        return (*parts, self.zero_points.read_bytes(read_into, start, stop)) if self.zero_points else parts


@dataclass(frozen=True)
class Rows(_Piece):
    """A run of another piece's rows."""

    source: Piece
    start: int
    stop: int

    @property
    def shape(self) -> Shape:
        return (self.stop - self.start, *self.source.shape[1:])

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        self.source.fill(out, self.start + start, read_into)

    @property
    def scheme(self) -> Blocks | None:
        return self.source.scheme

    def read_packed(self, read_into: ReadInto, start: int, stop: int) -> Parts:
        return self.source.read_packed(read_into, self.start + start, self.start + stop)


@dataclass(frozen=True)
class Transposed(_Piece):
    """Another piece with its last two axes swapped. Blocks run along rows, so it is only dense."""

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
class Stacked(_Piece):
    """Pieces of one shape, stacked along a new first axis."""

    slices: tuple[Piece, ...]

    @property
    def shape(self) -> Shape:
        return (len(self.slices), *self.slices[0].shape)

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        for piece, row in zip(self.slices[start:], out, strict=False):
            piece.fill(row, 0, read_into)

    @property
    def scheme(self) -> Blocks | None:
        return _common_scheme(self.slices)

    def read_packed(self, read_into: ReadInto, start: int, stop: int) -> Parts:
        each = [piece.read_packed(read_into, 0, piece.shape[0]) for piece in self.slices[start:stop]]
        return tuple(np.stack(arrays) for arrays in zip(*each, strict=True))


@dataclass(frozen=True)
class Joined(_Piece):
    """Pieces laid end to end along the first axis."""

    parts: tuple[Piece, ...]

    @property
    def shape(self) -> Shape:
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        for part, first, last in self._spans(start, start + len(out)):
            part.fill(out[: last - first], first, read_into)
            out = out[last - first :]

    @property
    def scheme(self) -> Blocks | None:
        return _common_scheme(self.parts)

    def read_packed(self, read_into: ReadInto, start: int, stop: int) -> Parts:
        each = [part.read_packed(read_into, first, last) for part, first, last in self._spans(start, stop)]
        return tuple(np.concatenate(arrays) for arrays in zip(*each, strict=True))

    def _spans(self, start: int, stop: int) -> Iterator[tuple[Piece, int, int]]:
        """Yield each part that holds some of these rows, with their range in that part."""
        for part in self.parts:
            rows = part.shape[0]
            if (first := max(start, 0)) < (last := min(stop, rows)):
                yield part, first, last
            start, stop = start - rows, stop - rows


Piece = Stored | Joined | Stacked | Scaled | Packed | Rows | Transposed
"""In a stored record, the kinds are told apart by the names of their fields."""


def transposed(piece: Piece) -> Piece:
    """Return the piece with its last two axes swapped. Two swaps cancel, and then cost nothing."""
    return piece.source if isinstance(piece, Transposed) else Transposed(piece)


def _common_scheme(pieces: tuple[Piece, ...]) -> Blocks | None:
    first = pieces[0].scheme
    return first if first and all(piece.scheme == first for piece in pieces) else None
