"""Block quantisation, in the layout of ONNX Runtime's MatMulNBits and QMoE.

Blocks have no zero point of their own, because the kernel for one token is a fifth faster without. Only
elementwise IEEE arithmetic and sums in a fixed order are used, so every machine gives the same bytes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_CACHED_ELEMENTS = 64 * 2024
"""A piece of this size stays in a core's own cache. At a power of two, its rows would evict each other."""
_TINY = np.float32(1e-30)


@dataclass(frozen=True)
class Blocks:
    """Each run of `size` weights along a row is (level - middle) * scale."""

    bits: int
    size: int

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    def parts(self, shape: tuple[int, ...]) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        *rows, width = shape
        return {
            ".levels": (np.dtype(np.uint8), (*rows, width * self.bits // 8)),
            ".scales": (np.dtype(np.float32), (*rows, width // self.size)),
        }

    def encode(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        blocks = rows.reshape(-1, self.size)
        levels = np.empty((len(blocks), self.size * self.bits // 8), np.uint8)
        scales = np.empty(len(blocks), np.float32)
        for span, steps, scale in self._quantise(blocks):
            whole = steps.astype(np.int8).view(np.uint8) + np.uint8(self.middle)
            levels[span] = (whole if self.bits == 8 else whole[::2] | whole[1::2] * np.uint8(16)).T
            scales[span] = scale
        return levels, scales

    def round(self, rows: np.ndarray) -> np.ndarray:
        blocks = rows.reshape(-1, self.size)
        for span, steps, scale in self._quantise(blocks):
            steps *= scale
            blocks[span] = steps.T
        return blocks.reshape(rows.shape)

    def _quantise(self, blocks: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """A piece's span, its steps from the middle, and its scales. A block is a column there, because
        NumPy reduces across rows many times faster than along short ones."""
        count = _CACHED_ELEMENTS // self.size
        for start in range(0, len(blocks), count):
            span = slice(start, start + count)
            columns = blocks[span].T.copy()
            yield span, *(_fit_nibbles(columns) if self.bits == 4 else _fit_bytes(columns))


def _fit_bytes(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scale = np.maximum(np.maximum(columns.max(0), -columns.min(0)) / 127, _TINY)
    columns *= 1 / scale
    return np.rint(columns, out=columns), scale


def _fit_nibbles(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The largest weight takes the step -8, which has no twin, whatever its sign. The scale is then the one
    that fits the chosen steps best."""
    low, high = columns.min(0), columns.max(0)
    steps = columns * np.copysign(8 / np.maximum(np.maximum(high, -low), _TINY), -(low + high))
    np.rint(steps, out=steps).clip(-8, 7, out=steps)
    columns *= steps
    along = _fold(columns)
    return steps, along / np.maximum(_fold(np.square(steps, out=columns)), 1)


def _fold(columns: np.ndarray) -> np.ndarray:
    """Sum a power of two of rows, in place. NumPy's own sum takes another order for a single column."""
    while half := len(columns) // 2:
        columns = np.add(columns[:half], columns[half:], out=columns[:half])
    return columns[0].copy()
