"""The changes that an adapter makes to a parameter. Each is applied to some rows, as they are read."""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, wraps
from typing import Any

import numpy as np

from stages.lib.models.checkpoints.stored import BLOCK_ELEMENTS, BasePiece, ReadInto, Stored

_NORM_ELEMENTS = 1 << 21
_FLOAT64_BITS = 53


@dataclass(frozen=True)
class LowRank:
    """LoRA: `scale * b @ a` is added to a matrix. For a stack, the factors hold every expert's."""

    a: Stored
    b: Stored
    scale: float
    transposed: bool = False
    """Whether the matrix is [in, out], as an embedding is."""
    magnitudes: Stored | None = None
    """DoRA: the sum is rescaled so that the weights of each output have this length."""
    expert: int | None = None
    """If set, the factors are for this expert alone, and for its rows from `first_row` on."""
    first_row: int = 0

    def apply(self, out: np.ndarray, start: int, base: BasePiece, read_into: ReadInto) -> None:
        """Change `out`, which holds the rows of `base` from `start` on."""
        if self.expert is not None:
            if start <= self.expert < start + len(out):
                rows = out[self.expert - start, self.first_row : self.first_row + self.b.shape[0]]
                self._merge(rows, 0, *self._factors(read_into), base, read_into)
        elif out.ndim == 3 and len(self.a.shape) == 2:
            for index, matrix in enumerate(out, start):
                self._merge(matrix, 0, *self._factors(read_into, index, base.shape[0]), base, read_into)
        else:
            self._merge(out, start, *self._factors(read_into), base, read_into)

    def _factors(
        self, read_into: ReadInto, index: int = 0, experts: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return one matrix's factors, as [rows, rank] and [rank, columns]."""
        rank = self.a.shape[0] // experts
        a = _whole(self.a, read_into).reshape(experts, rank, -1)[index]
        b = _whole(self.b, read_into).reshape(-1, rank, experts)[..., index]
        return (a.T, b.T) if self.transposed else (b, a)

    def _merge(
        self,
        rows: np.ndarray,
        start: int,
        left: np.ndarray,
        right: np.ndarray,
        base: BasePiece,
        read_into: ReadInto,
    ) -> None:
        magnitudes = self.magnitudes.read(read_into).reshape(-1) if self.magnitudes else None
        for band, merged in _sums(rows, left[start:], right, self.scale):
            if magnitudes is not None and self.transposed:
                merged *= magnitudes / _column_norms(self, base, read_into)
            elif magnitudes is not None:
                merged *= (magnitudes[start:][band] / np.sqrt(np.square(merged).sum(axis=1)))[:, None]
            rows[band] = merged.reshape(rows[band].shape)


@dataclass(frozen=True)
class ReplacedRows:
    """Trained tokens: the rows with these indices get new values."""

    indices: tuple[int, ...]
    values: Stored

    def apply(self, out: np.ndarray, start: int, base: BasePiece, read_into: ReadInto) -> None:
        for row, index in enumerate(self.indices):
            if start <= index < start + len(out):
                out[index - start] = self.values.read(read_into, row, row + 1)[0]


@dataclass(frozen=True)
class AddedBias:
    """`scale * bias` is added to a bias."""

    bias: Stored
    scale: float

    def apply(self, out: np.ndarray, start: int, base: BasePiece, read_into: ReadInto) -> None:
        out += self.bias.read(read_into, start, start + len(out)) * np.float32(self.scale)


Update = LowRank | ReplacedRows | AddedBias


def _sums(
    rows: np.ndarray, left: np.ndarray, right: np.ndarray, scale: float
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield `rows + scale * left @ right` in float64, band by band.

    The factors are first rounded to about float32's precision, on grids on which their product is exact.
    So the order of BLAS's sums does not matter, and every processor exports the same bytes.
    """
    bits = (_FLOAT64_BITS - math.ceil(math.log2(len(right)))) // 2
    right = _on_grid(right, 0, bits)
    step = max(1, BLOCK_ELEMENTS // right.shape[1])
    for first in range(0, len(rows), step):
        band = slice(first, min(first + step, len(rows)))
        merged = _on_grid(left[band], 1, bits) @ right
        merged *= scale
        merged += rows[band].reshape(merged.shape)
        merged += 0.0  # BLAS may give a zero either sign.
        yield band, merged


def _on_grid(values: np.ndarray, axis: int, bits: int) -> np.ndarray:
    """Round each run along an axis to multiples of a power of two, of which its largest takes `bits` bits."""
    unit = np.ldexp(1.0, np.frexp(np.abs(values).max(axis, keepdims=True))[1] - bits)
    return np.rint(values / unit) * unit


def _latest_kept(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Keep a few results, since the threads that read one parameter all need the same ones."""
    cached, lock = lru_cache(maxsize=4)(function), threading.Lock()

    @wraps(function)
    def once(*arguments: Any) -> np.ndarray:
        with lock:
            return cached(*arguments)

    return once


@_latest_kept
def _whole(factor: Stored, read_into: ReadInto) -> np.ndarray:
    return factor.read(read_into)


@_latest_kept
def _column_norms(update: LowRank, base: BasePiece, read_into: ReadInto) -> np.ndarray:
    """Return the length of each column of the sum, which takes a pass over the whole matrix."""
    left, right = update._factors(read_into)
    squares, step = np.zeros(right.shape[1]), max(1, _NORM_ELEMENTS // right.shape[1])
    for first in range(0, len(left), step):
        for _, merged in _sums(base.read(read_into, first, first + step), left[first:], right, update.scale):
            squares += np.square(merged).sum(axis=0)
    return np.sqrt(squares)
