"""A weight as it lies in the data files, and how its bytes are made from its source."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from stages.lib.ir.weight_source import WeightSource
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.quantize.blocks import Blocks, Layout, Parts, Shape
from stages.lib.quantize.schemes import Scheme

_BATCH_ELEMENTS = 1 << 21
_BAND_ROWS = 128
"""A matrix is transposed in bands of this many rows, which the processor's cache can hold."""


@dataclass(frozen=True)
class Batch:
    """A piece of work that makes the next bytes of each of a weight's tensors."""

    elements: int
    run: Callable[[], Parts]


@dataclass(frozen=True)
class Weight:
    """A weight's spec, with the way in which a lowering wants it stored."""

    spec: WeightSpec
    scheme: Scheme
    transposed: bool = False
    """Whether it is stored with the last two axes swapped, as [in, out]. Only floats can be."""
    span: tuple[int, int] | None = None
    """If set, only the spec's rows from the first number up to the second are stored."""
    halves: Literal["joined", "interleaved"] | None = None
    """How a transposed stack has gate and up along axis 1, if the two are to be stored as two tensors."""
    doubled: bool = False
    """Whether a stack that is not transposed has each row along axis 1 twice running."""
    for_drafts: bool = False
    """Whether it is a coarser copy of another weight, which only a draft head reads for its guesses."""

    @property
    def name(self) -> str:
        first, *others = self.spec.parameters
        joined = "".join(f"+{'.'.join(other.split('.')[-2:])}" for other in others)
        rows = f".{self.rows.start}_{self.rows.stop}" if self.span else ""
        return first + joined + rows + ".T" * self.transposed + ".draft" * self.for_drafts

    @property
    def rows(self) -> range:
        """The rows of the spec's first axis that are stored."""
        return range(*(self.span or self.spec.shape[:1] or (1,)))

    @property
    def shape(self) -> Shape:
        shape = (len(self.rows), *self.spec.shape[1:]) if self.span else self.spec.shape
        if self.doubled:
            return (shape[0], 2 * shape[1], *shape[2:])
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape

    @property
    def is_reordered(self) -> bool:
        """Whether its last tensor gives the order of its columns."""
        return isinstance(self.scheme, Blocks) and self.scheme.reordered

    @property
    def layout(self) -> Layout:
        """The tensors that store the weight, by the suffix of their names."""
        if not self.halves:
            return self.scheme.layout(self.shape)
        (half,) = self.scheme.layout((*self.shape[:-1], self.shape[-1] // 2)).values()
        return {".gate": half, ".up": half}

    def split(self, stack: np.ndarray) -> Parts:
        """Return views of the parts of [experts, out, ...] that are stored as separate tensors."""
        if self.halves == "interleaved":
            return stack[:, 0::2], stack[:, 1::2]
        return tuple(np.split(stack, 2 if self.halves else 1, axis=1))

    def batches(self, source: WeightSource) -> Iterator[Batch]:
        """Cut the making of the weight's bytes into batches, in the order of those bytes."""
        rows, width = self.rows, math.prod(self.spec.shape[1:])
        whole = self.transposed and len(self.spec.shape) == 2
        step = len(rows) if whole else max(1, _BATCH_ELEMENTS // width)
        encode = self._encode_transposed_matrix if whole else self._encode
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            yield Batch(len(some) * width, partial(encode, source, some))

    def _encode(self, source: WeightSource, rows: range) -> Parts:
        if self.doubled:
            return tuple(part.repeat(2, 1) for part in replace(self, doubled=False)._encode(source, rows))
        if (blocks := source.packed_as(self.spec)) and blocks == self.scheme:
            parts = source.read_packed(self.spec, rows)
            if not blocks.reordered:
                return parts
            order = source.column_order(self.spec)  # All rows share it, so only the first batch has it.
            return (*parts, order if rows.start == self.rows.start else order[:0])
        values = source.read(self.spec, rows)
        if not self.transposed:
            return self.scheme.encode(values)
        return tuple(map(self._encode_transposed_stack, self.split(values)))

    def _encode_transposed_stack(self, values: np.ndarray) -> np.ndarray:
        out = self._empty(values.swapaxes(1, 2).shape)
        for expert, matrix in zip(values, out, strict=True):
            self._transpose(partial(expert.take, axis=0), matrix)
        return out

    def _encode_transposed_matrix(self, source: WeightSource, rows: range) -> Parts:
        if self.spec.transposed and not self.span:
            as_in_the_model = replace(self.spec, shape=self.shape, transposed=False)
            return self.scheme.encode(source.read(as_in_the_model, range(self.shape[0])))
        out = self._empty(self.shape)
        self._transpose(lambda band: source.read(self.spec, rows[band.start : band.stop]), out)
        return (out,)

    def _empty(self, shape: Shape) -> np.ndarray:
        ((dtype, _),) = self.scheme.layout(shape).values()
        return np.empty(shape, dtype)

    def _transpose(self, read: Callable[[range], np.ndarray], out: np.ndarray) -> None:
        # Rows that lie a power of two apart evict each other from the cache, so these are a little longer.
        staging = np.empty((_BAND_ROWS, len(out) + 32), out.dtype)[:, : len(out)]
        for start in range(0, out.shape[1], _BAND_ROWS):
            band = range(start, min(start + _BAND_ROWS, out.shape[1]))
            (staging[: len(band)],) = self.scheme.encode(read(band))
            out[:, band.start : band.stop] = staging[: len(band)].T
