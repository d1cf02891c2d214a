"""How a weight is stored at each precision. The reference rounds its weights by the same rules."""

import math
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.quantize.blocks import Blocks

Shape = tuple[int, ...]


class Format(Protocol):
    """Works on the last axis alone, so a tensor can be encoded a few rows at a time."""

    def parts(self, shape: Shape) -> dict[str, tuple[np.dtype, Shape]]:
        """The tensors that hold a weight, by the suffix of their names."""

    def encode(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """One array for each part. `rows` may be overwritten."""

    def round(self, rows: np.ndarray) -> np.ndarray:
        """The float32 values that the stored rows stand for."""


@dataclass(frozen=True)
class Floats:
    dtype: str

    def parts(self, shape: Shape) -> dict[str, tuple[np.dtype, Shape]]:
        return {"": (np.dtype(self.dtype), shape)}

    def encode(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        if rows.dtype == self.dtype:
            return (rows,)
        largest = float(np.finfo(self.dtype).max)
        return (rows.clip(-largest, largest, out=rows).astype(self.dtype),)

    def round(self, rows: np.ndarray) -> np.ndarray:
        return self.encode(rows)[0].astype(np.float32, copy=False)


FP32, FP16 = Floats("float32"), Floats("float16")
INT8, INT4 = Blocks(bits=8, size=128), Blocks(bits=4, size=128)
"""The kernels pay for each block, so a row gets the longest that divides it."""
_SMALLEST_BLOCK = 32

_FORMATS: dict[str, dict[str, Format]] = {
    "fp32": {},
    "fp16": {"matrix": FP16, "sensitive": FP16, "embedding": FP16, "experts": FP16, "control": FP16},
    "int8": {"matrix": INT8, "sensitive": INT8, "embedding": INT8, "experts": INT8},
    "int4": {"matrix": INT4, "sensitive": INT8, "embedding": INT8, "experts": INT4},
}
"""By precision and role. Whatever is not listed stays in float32."""


def format_of(recipe: WeightSpec, precision: str) -> Format:
    chosen = _FORMATS[precision].get(recipe.role, FP32)
    if not isinstance(chosen, Blocks):
        return chosen
    size = math.gcd(chosen.size, *_blocked_widths(recipe))
    return replace(chosen, size=size) if size >= _SMALLEST_BLOCK else FP32


def _blocked_widths(recipe: WeightSpec) -> Shape:
    """One kernel takes both matrices of an expert, so either both are quantised or neither is."""
    if recipe.role != "experts":
        return recipe.shape[-1:]
    _, rows, columns = recipe.shape
    return (rows // 2 if "gate_up" in recipe.parameters[0] else rows, columns)
