"""A weight as it lies in the data file, and how its bytes are made from the checkpoint."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.models.checkpoints.parameters import Parameters
from stages.lib.quantize.formats import Format, Shape

_BATCH_ELEMENTS = 1 << 21
_BAND_ROWS = 128
"""A matrix is transposed in bands of this many rows, which the processor's cache can hold."""


@dataclass(frozen=True)
class Batch:
    """Makes the next bytes of each part of a weight."""

    elements: int
    run: Callable[[], tuple[np.ndarray, ...]]


@dataclass(frozen=True)
class Weight:
    recipe: WeightSpec
    format: Format
    transposed: bool = False
    """Stored with the last two axes swapped: [in, out]."""
    rows: range | None = None
    """Only these of the recipe's rows."""

    @property
    def name(self) -> str:
        first, *others = self.recipe.parameters
        joined = "".join(f"+{'.'.join(other.split('.')[-2:])}" for other in others)
        rows = f".{self.rows.start}_{self.rows.stop}" if self.rows else ""
        return first + joined + rows + ".T" * self.transposed

    @property
    def shape(self) -> Shape:
        shape = (len(self.rows), *self.recipe.shape[1:]) if self.rows else self.recipe.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape

    def batches(self, parameters: Parameters) -> Iterator[Batch]:
        count, *rest = self.recipe.shape or (1,)
        rows, width = self.rows or range(count), math.prod(rest)
        whole = self.transposed and len(rest) == 1
        step = len(rows) if whole else max(1, _BATCH_ELEMENTS // width)
        for start in range(0, len(rows), step):
            span = rows[start : start + step]
            encode = self._encode_matrix if whole else self._encode
            yield Batch(len(span) * width, partial(encode, parameters, span))

    def _encode(self, parameters: Parameters, rows: range) -> tuple[np.ndarray, ...]:
        values = _read(parameters, self.recipe, rows)
        if not self.transposed:
            return self.format.encode(values)
        out = self._empty((len(rows), *self.shape[1:]))
        for source, matrix in zip(values, out, strict=True):
            self._transpose(partial(source.take, axis=0), matrix)
        return (out,)

    def _encode_matrix(self, parameters: Parameters, rows: range) -> tuple[np.ndarray, ...]:
        if self.recipe.transposed and not self.rows:
            return self.format.encode(parameters.read(self.recipe.parameters[0]))
        out = self._empty(self.shape)
        self._transpose(lambda band: _read(parameters, self.recipe, rows[band.start : band.stop]), out)
        return (out,)

    def _empty(self, shape: Shape) -> np.ndarray:
        ((dtype, _),) = self.format.parts(shape).values()
        return np.empty(shape, dtype)

    def _transpose(self, read: Callable[[range], np.ndarray], out: np.ndarray) -> None:
        # Rows that lie a power of two apart evict each other from the cache, so these are a little longer.
        staging = np.empty((_BAND_ROWS, len(out) + 32), out.dtype)[:, : len(out)]
        for start in range(0, out.shape[1], _BAND_ROWS):
            band = range(start, min(start + _BAND_ROWS, out.shape[1]))
            (staging[: len(band)],) = self.format.encode(read(band))
            out[:, band.start : band.stop] = staging[: len(band)].T


def _read(parameters: Parameters, recipe: WeightSpec, rows: range) -> np.ndarray:
    if recipe.transposed and len(recipe.shape) == 2:
        values = parameters.read(recipe.parameters[0])[:, rows.start : rows.stop].T
    else:
        values = _read_joined(parameters, recipe.parameters, rows)
        values = values.swapaxes(-1, -2) if recipe.transposed else values
    if recipe.shuffle > 1:
        values = values.reshape(len(rows), recipe.shuffle, -1, *recipe.shape[2:]).swapaxes(1, 2)
    values = np.ascontiguousarray(values).reshape(len(rows), *recipe.shape[1:])
    return values + np.float32(recipe.offset) if recipe.offset else values


def _read_joined(parameters: Parameters, names: tuple[str, ...], rows: range) -> np.ndarray:
    pieces, first = [], 0
    for name in names:
        count = (parameters.shape(name) or (1,))[0]
        start, stop = max(rows.start - first, 0), min(rows.stop - first, count)
        if start < stop:
            pieces.append(parameters.read(name, start, stop))
        first += count
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
