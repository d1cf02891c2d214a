"""Block quantisation, in the layout of ONNX Runtime's MatMulNBits and QMoE.

Only elementwise IEEE arithmetic and sums in a fixed order are used, so every machine gives the same bytes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_CACHED_ELEMENTS = 32 * 4048
"""A piece of this size stays in a core's own cache. At a power of two, its rows would evict each other."""
_TINY = np.float32(1e-30)


@dataclass(frozen=True)
class Blocks:
    """Each run of `size` weights along a row is (level - zero) * scale."""

    bits: int
    size: int

    @property
    def has_zeros(self) -> bool:
        """With 256 levels, little is gained by moving the zero from the middle."""
        return self.bits == 4

    def parts(self, shape: tuple[int, ...]) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        *rows, width = shape
        count = width // self.size
        parts: dict[str, tuple[np.dtype, tuple[int, ...]]] = {
            ".levels": (np.dtype(np.uint8), (*rows, width * self.bits // 8)),
            ".scales": (np.dtype(np.float32), (*rows, count)),
        }
        if self.has_zeros:
            parts[".zeros"] = (np.dtype(np.uint8), (*rows, (count + 1) // 2))
        return parts

    def encode(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        blocks = rows.reshape(-1, self.size)
        levels = np.empty((len(blocks), self.size * self.bits // 8), np.uint8)
        scales, zeros = np.empty(len(blocks), np.float32), np.empty(len(blocks), np.uint8)
        for span, steps, scale, zero in self._quantise(blocks):
            steps += zero
            whole = steps.astype(np.uint8)
            levels[span] = (whole if self.bits == 8 else whole[::2] | whole[1::2] * np.uint8(16)).T
            scales[span], zeros[span] = scale, zero
        if not self.has_zeros:
            return levels, scales
        by_row = zeros.reshape(-1, rows.shape[-1] // self.size)
        by_row = np.pad(by_row, ((0, 0), (0, by_row.shape[1] % 2)))
        return levels, scales, by_row[:, ::2] | by_row[:, 1::2] << 4

    def round(self, rows: np.ndarray) -> np.ndarray:
        blocks = rows.reshape(-1, self.size)
        for span, steps, scale, _ in self._quantise(blocks):
            steps *= scale
            blocks[span] = steps.T
        return blocks.reshape(rows.shape)

    def _quantise(self, blocks: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
        """A piece's span, and its steps from the zero, scales and zeros. A block is a column there,
        because NumPy reduces across rows many times faster than along short ones."""
        count = _CACHED_ELEMENTS // self.size
        for start in range(0, len(blocks), count):
            span = slice(start, start + count)
            columns = blocks[span].T.copy()
            yield span, *(_fit_range(columns) if self.has_zeros else _fit_magnitude(columns))


def _fit_magnitude(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    scale = np.maximum(np.maximum(columns.max(0), -columns.min(0)) / 127, _TINY)
    columns *= 1 / scale
    return np.rint(columns, out=columns), scale, np.full_like(scale, 128)


def _fit_range(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Spread 16 levels over each block's range, then take the scale that fits those levels best."""
    low, high = np.minimum(columns.min(0), 0), np.maximum(columns.max(0), 0)
    inverse = 15 / np.maximum(high - low, _TINY)
    zero = np.rint(-low * inverse)
    steps = columns * inverse
    np.rint(steps, out=steps)
    np.minimum(steps, 15 - zero, out=steps)
    columns *= steps
    along = columns.sum(0)
    return steps, along / np.maximum(np.square(steps, out=columns).sum(0), 1), zero
