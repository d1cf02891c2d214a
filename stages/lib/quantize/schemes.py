"""A scheme says how one tensor's values are stored: as floats, or quantised in blocks.

Every scheme works on the last axis alone, so a tensor can be encoded and decoded a few rows at a time.
"""

from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np

from stages.lib.quantize.blocks import Blocks, Layout, Parts, Shape


@dataclass(frozen=True)
class Floats:
    """Each weight is the nearest finite number of one floating-point type."""

    dtype: Literal["float32", "float16", "bfloat16"]

    def layout(self, shape: Shape) -> Layout:
        """Return the one tensor that holds a weight of this shape."""
        return {"": (np.dtype(self.dtype), shape)}

    def encode(self, rows: np.ndarray) -> Parts:
        """Return the stored form of float32 rows, which may be overwritten."""
        if rows.dtype == self.dtype:
            return (rows,)
        largest = float(ml_dtypes.finfo(self.dtype).max)
        return (rows.clip(-largest, largest, out=rows).astype(self.dtype),)

    def decode(self, parts: Parts) -> np.ndarray:
        """Return the float32 values that stored rows stand for, in a new array."""
        return np.array(parts[0], np.float32, order="C")


Scheme = Floats | Blocks
FP32, FP16 = Floats("float32"), Floats("float16")
