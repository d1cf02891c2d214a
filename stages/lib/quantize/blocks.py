"""Block quantisation, in the layout of ONNX Runtime's MatMulNBits and QMoE.

Only elementwise IEEE arithmetic and sums in a fixed order are used, so every machine gives the same bytes.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Shape = tuple[int, ...]
Layout = dict[str, tuple[np.dtype, Shape]]
"""The type and shape of each tensor that holds a weight, by the suffix of its name."""
Parts = tuple[np.ndarray, ...]
"""Some rows of a weight as they are stored: one array for each tensor of its layout."""

LARGEST_BLOCK = 128
"""Longer blocks would save next to nothing."""
SMALLEST_SCALE = np.float32(1e-30)
_CACHED_ELEMENTS = 64 * 2024
"""This many weights stay in a core's own cache. At a power of two, their rows would evict each other."""


@dataclass(frozen=True)
class Blocks:
    """Each run of `size` weights along a row is (quantised value - zero point) * scale.

    Quantised values and zero points are unsigned. At 4 bits two share a byte, the first in its low half.
    """

    bits: Literal[4, 8]
    size: int
    zero_points: bool = False
    """Whether each block stores a zero point. If not, it is `middle`."""
    scale_type: Literal["float32", "float16"] = "float32"
    reordered: bool = False
    """Whether the columns are stored in another order, as GPTQ's activation order needs. A last tensor then
    gives the dense column of each stored one. Only a checkpoint supplies such weights."""

    def __post_init__(self) -> None:
        if self.size <= 0 or self.size * self.bits % 8:
            raise ValueError(f"a block fills a positive number of bytes, and {self.size} weights do not")

    def __str__(self) -> str:
        extras = ["zero points"] * self.zero_points + ["float16 scales"] * (self.scale_type == "float16")
        extras += ["reordered columns"] * self.reordered
        return f"{self.bits} bits in blocks of {self.size}" + f" with {' and '.join(extras)}" * bool(extras)

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    def layout(self, shape: Shape) -> Layout:
        """Return the tensors that hold a weight of this shape. Each row of zero points starts a new byte."""
        *rows, width = shape
        count = width // self.size
        layout: Layout = {
            ".quantised": (np.dtype(np.uint8), (*rows, width * self.bits // 8)),
            ".scales": (np.dtype(self.scale_type), (*rows, count)),
        }
        if self.zero_points:
            layout[".zero_points"] = (np.dtype(np.uint8), (*rows, (count * self.bits + 7) // 8))
        if self.reordered:
            layout[".columns"] = (np.dtype(np.int32), (width,))
        return layout

    def encode(self, rows: np.ndarray) -> Parts:
        """Round float32 rows to the nearest quantised values, and return their stored form."""
        blocks = rows.reshape(-1, self.size)
        values = np.empty((len(blocks), self.size * self.bits // 8), np.uint8)
        scales = np.empty(len(blocks), self.scale_type)
        zeros = np.empty(len(blocks), np.uint8)
        count = _CACHED_ELEMENTS // self.size
        for span in (slice(start, start + count) for start in range(0, len(blocks), count)):
            # A block becomes a column, because NumPy reduces across rows far faster than along short ones.
            columns = blocks[span].T.copy()
            if self.zero_points:
                whole, scales[span], zeros[span] = _fit_range(columns, 2 * self.middle - 1)
            else:
                steps, scales[span] = _fit_nibbles(columns) if self.bits == 4 else _fit_bytes(columns)
                whole = steps.astype(np.int8).view(np.uint8) + np.uint8(self.middle)
            values[span] = self.pack(whole.T)
        by_row = (*rows.shape[:-1], -1)
        parts = values.reshape(by_row), scales.reshape(by_row)
        return (*parts, self.pack(zeros.reshape(by_row))) if self.zero_points else parts

    def decode(self, parts: Parts) -> np.ndarray:
        """Return the float32 values that stored rows stand for, in a new array."""
        values, scales, *zeros = parts[:-1] if self.reordered else parts
        steps = self.unpack(values).astype(np.float32).reshape(*scales.shape, self.size)
        steps -= self.unpack(zeros[0])[..., : scales.shape[-1], None] if zeros else self.middle
        steps *= scales.astype(np.float32, copy=False)[..., None]
        rows = steps.reshape(*scales.shape[:-1], scales.shape[-1] * self.size)
        return rows.take(np.argsort(parts[-1]), axis=-1) if self.reordered else rows

    def pack(self, values: np.ndarray) -> np.ndarray:
        """Return the stored bytes of rows of quantised values, which are given one to a byte."""
        if self.bits == 8:
            return values
        packed = values[..., ::2].copy(order="K")
        packed[..., : values.shape[-1] // 2] |= values[..., 1::2] * np.uint8(16)
        return packed

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        """Return the quantised values of stored rows, one to a byte."""
        if self.bits == 8:
            return packed
        pairs = np.ascontiguousarray(packed, "<u2")
        return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)


def _fit_bytes(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each weight's signed steps and each block's scale. The largest weight takes 127 steps."""
    scale = np.maximum(np.maximum(columns.max(0), -columns.min(0)) / 127, SMALLEST_SCALE)
    columns *= 1 / scale
    return np.rint(columns, out=columns), scale


def _fit_nibbles(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each weight's signed steps and each block's scale.

    The steps run from -8 to 7, so the largest weight takes -8 whatever its sign. It may lie up to half a
    step beyond, which makes every step smaller, if no weight of the other sign then passes 7.5. The scale is
    the one that fits the chosen steps with the least squared error.
    """
    low, high = columns.min(0), columns.max(0)
    largest, opposite = (np.maximum(pick(high, -low), SMALLEST_SCALE) for pick in (np.maximum, np.minimum))
    per_unit = (7.5 / opposite).clip(8 / largest, 8.5 / largest)
    steps = columns * np.copysign(per_unit, -(low + high))
    np.rint(steps, out=steps).clip(-8, 7, out=steps)
    columns *= steps
    along = _sum_rows(columns)
    return steps, along / np.maximum(_sum_rows(np.square(steps, out=columns)), 1)


def _fit_range(columns: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return quantised values from 0 to `top`, with the scales and zero points that span each block and 0."""
    low, high = np.minimum(columns.min(0), 0), np.maximum(columns.max(0), 0)
    scale = np.maximum((high - low) / top, SMALLEST_SCALE)
    zero = np.rint(-low / scale)
    values = (np.rint(columns / scale) + zero).clip(0, top)
    return values.astype(np.uint8), scale, zero


def _sum_rows(columns: np.ndarray) -> np.ndarray:
    """Sum the rows pairwise, in place. NumPy's own sum takes another order for a single column."""
    while half := len(columns) // 2:
        columns[:half] += columns[-half:]
        columns = columns[:-half]
    return columns[0].copy()
