"""How a parameter is put together from a checkpoint's bytes: a small tree of pieces, read by rows.

Every piece gives dense float32 rows. One that holds block-quantised values also gives them still packed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from stages.lib.models.checkpoints.ggml import Ggml
from stages.lib.models.checkpoints.packings import Fp4, Integers
from stages.lib.models.checkpoints.stored import (
    BLOCK_ELEMENTS,
    BasePiece,
    BlockPiece,
    ReadInto,
    Stored,
)
from stages.lib.models.checkpoints.updates import Update
from stages.lib.quantize.blocks import Blocks, Parts, Shape


@dataclass(frozen=True)
class Scaled(BasePiece):
    """FP8 values times one scale for each block of the last two axes. The scales have the values' axes."""

    values: Piece
    scales: Piece
    block: tuple[int, int]
    divides: bool
    """Whether the values are divided by the scales instead."""

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def is_quantised(self) -> bool:
        return True

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        self.values.fill(out, start, read_into)
        if out.ndim == 2:
            self._scale(out, start, self.scales, read_into)
            return
        for index, matrix in enumerate(out, start):
            self._scale(matrix, 0, Rows(self.scales, index, index + 1), read_into)

    def _scale(self, rows: np.ndarray, start: int, scales: Piece, read_into: ReadInto) -> None:
        height, width = self.block
        first, last = start // height, math.ceil((start + len(rows)) / height)
        bands = scales.read(read_into)[0] if len(scales.shape) == 3 else scales.read(read_into, first, last)
        if bands.shape[1] > 1:
            bands = np.repeat(bands, width, axis=1)[:, : rows.shape[1]]
        apply = np.divide if self.divides else np.multiply
        if height == 1:
            apply(rows, bands, out=rows)
            return
        for band, factors in enumerate(bands, first):
            own = rows[max(band * height - start, 0) : (band + 1) * height - start]
            apply(own, factors, out=own)


@dataclass(frozen=True)
class Packed(BlockPiece):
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

    def read_packed(self, read_into: ReadInto, start: int, stop: int) -> Parts:
        scales = self.scales.read(read_into, start, stop).astype(self.blocks.scale_type, copy=False)
        parts = self.quantised.raw_rows(read_into, start, stop), scales
        return (*parts, self.zero_points.raw_rows(read_into, start, stop)) if self.zero_points else parts


@dataclass(frozen=True)
class Rows(BasePiece):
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

    def column_order(self, read_into: ReadInto) -> np.ndarray:
        return self.source.column_order(read_into)

    def read_packed(self, read_into: ReadInto, start: int, stop: int) -> Parts:
        return self.source.read_packed(read_into, self.start + start, self.start + stop)


@dataclass(frozen=True)
class PermutedRows(BasePiece):
    """Another piece with its rows in another order."""

    source: Piece
    rows: tuple[int, ...]
    """The source's run of rows that each run here is. The pattern repeats until the rows end."""
    run: int

    @property
    def shape(self) -> Shape:
        return self.source.shape

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        spans, places = self._spans(start, start + len(out))
        out[...] = np.concatenate([self.source.read(read_into, *span) for span in spans])[places]

    @property
    def scheme(self) -> Blocks | None:
        return self.source.scheme

    def read_packed(self, read_into: ReadInto, start: int, stop: int) -> Parts:
        spans, places = self._spans(start, stop)
        each = [self.source.read_packed(read_into, *span) for span in spans]
        return tuple(np.concatenate(arrays)[places] for arrays in zip(*each, strict=True))

    def _spans(self, start: int, stop: int) -> tuple[list[tuple[int, int]], np.ndarray]:
        """Return the spans of the source that hold just these rows, and the place of each row in them."""
        pattern, wanted = _spread(self.rows, self.run), np.arange(start, stop)
        within = wanted % len(pattern)
        needed, places = np.unique(wanted - within + pattern[within], return_inverse=True)
        spans = np.split(needed, np.flatnonzero(np.diff(needed) > 1) + 1)
        return [(int(span[0]), int(span[-1]) + 1) for span in spans], places


@dataclass(frozen=True)
class PermutedColumns(BasePiece):
    """Another piece with its columns in another order. It stays packed if whole blocks move."""

    source: Piece
    columns: tuple[int, ...]
    """The source's run of columns that each run here is."""
    run: int

    @property
    def shape(self) -> Shape:
        return self.source.shape

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        out[...] = self._permuted(self.source.read(read_into, start, start + len(out)))

    @property
    def scheme(self) -> Blocks | None:
        blocks = self.source.scheme
        return blocks if blocks and self.run % blocks.size == 0 else None

    def read_packed(self, read_into: ReadInto, start: int, stop: int) -> Parts:
        return tuple(map(self._permuted, self.source.read_packed(read_into, start, stop)))

    def _permuted(self, rows: np.ndarray) -> np.ndarray:
        return rows.take(_spread(self.columns, rows.shape[-1] // len(self.columns)), axis=-1)


@dataclass(frozen=True)
class Mapped(BasePiece):
    """A function of each of another piece's values. It is rounded once, so all processors agree."""

    source: Piece
    function: Literal["less_one", "log_of_negative"]

    @property
    def shape(self) -> Shape:
        return self.source.shape

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        values = self.source.read(read_into, start, start + len(out)).astype(np.float64)
        out[...] = values - 1 if self.function == "less_one" else np.log(-values)


@dataclass(frozen=True)
class Transposed(BasePiece):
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
        step = max(1, BLOCK_ELEMENTS // self.shape[0])
        for first in range(0, out.shape[1], step):
            band = self.source.read(read_into, first, first + step)
            out[:, first : first + step] = band[:, start : start + len(out)].T


@dataclass(frozen=True)
class Stacked(BasePiece):
    """Pieces of one shape, stacked along a new first axis."""

    slices: tuple[Piece, ...]

    @property
    def shape(self) -> Shape:
        return (len(self.slices), *self.slices[0].shape)

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        for piece, row in zip(self.slices[start:], out, strict=False):
            piece.fill(row, 0, read_into)

    @cached_property
    def scheme(self) -> Blocks | None:
        """Slices that each order their columns in their own way share no scheme."""
        common = _common_scheme(self.slices)
        return None if common and common.reordered else common

    def read_packed(self, read_into: ReadInto, start: int, stop: int) -> Parts:
        each = [piece.read_packed(read_into, 0, piece.shape[0]) for piece in self.slices[start:stop]]
        return tuple(np.stack(arrays) for arrays in zip(*each, strict=True))


@dataclass(frozen=True)
class Joined(BasePiece):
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

    def column_order(self, read_into: ReadInto) -> np.ndarray:
        """Return the order that all parts have, or an empty array if they differ."""
        first, *others = (part.column_order(read_into) for part in self.parts)
        return first if all(np.array_equal(first, other) for other in others) else first[:0]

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


@dataclass(frozen=True)
class Adapted(BasePiece):
    """Another piece with an adapter's updates. They change its dense values, so it is never packed."""

    base: Piece
    updates: tuple[Update, ...]

    @property
    def shape(self) -> Shape:
        return self.base.shape

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        self.base.fill(out, start, read_into)
        for update in self.updates:
            update.apply(out, start, self.base, read_into)


Piece = (
    Stored
    | Joined
    | Stacked
    | Scaled
    | Packed
    | Integers
    | Fp4
    | Ggml
    | Rows
    | PermutedRows
    | PermutedColumns
    | Mapped
    | Transposed
    | Adapted
)
"""In a stored record, the kinds are told apart by the names of their fields."""


def transposed(piece: Piece) -> Piece:
    """Return the piece with its last two axes swapped. Two swaps cancel, and then cost nothing."""
    return piece.source if isinstance(piece, Transposed) else Transposed(piece)


def _spread(order: tuple[int, ...], run: int) -> np.ndarray:
    """Turn an order of runs into that of their elements."""
    return (np.array(order)[:, None] * run + np.arange(run)).reshape(-1)


def _common_scheme(pieces: tuple[Piece, ...]) -> Blocks | None:
    first = pieces[0].scheme
    return first if first and all(piece.scheme == first for piece in pieces) else None
