"""Gives transformers' parameters the values that a program's weights stand for."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import torch

from stages.lib.cores import usable_cores
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.quantize.formats import FP32, format_of

Round = Callable[[np.ndarray], np.ndarray]
_PIECE_ELEMENTS = 1 << 21
_MX_BLOCK = 32
_E2M3_MAX, _E2M3_TOP_EXPONENT = 7.5, 2


class Rounding:
    """Every format works on rows, so neither joining nor reordering them changes a value."""

    def __init__(self, rules: Mapping[str, tuple[WeightSpec, Round]]) -> None:
        self._rules = rules

    def __bool__(self) -> bool:
        return bool(self._rules)

    def apply(self, name: str, parameter: torch.Tensor) -> None:
        if name not in self._rules:
            return
        recipe, round_rows = self._rules[name]
        values = parameter.detach().numpy()
        values = values.swapaxes(-1, -2) if recipe.transposed else values
        step = max(1, _PIECE_ELEMENTS // values[0].size)

        def round_piece(start: int) -> None:
            piece = values[start : start + step]
            rows = np.ascontiguousarray(piece).reshape(-1, recipe.shape[-1])
            piece[...] = round_rows(rows).reshape(piece.shape)

        with ThreadPoolExecutor(usable_cores()) as pool:
            list(pool.map(round_piece, range(0, len(values), step)))


def as_exported(recipes: Iterable[tuple[WeightSpec, str]]) -> Rounding:
    """Takes each recipe with the precision of its export."""
    formats = {recipe: format_of(recipe, precision) for recipe, precision in recipes}
    return Rounding(
        {name: (r, stored.round) for r, stored in formats.items() if stored != FP32 for name in r.parameters}
    )


def as_mxfp6(recipes: Iterable[WeightSpec], tables: set[str]) -> Rounding:
    """Every operand of a MatMul, which leaves out the named look-up tables."""
    matrices = [recipe for recipe in recipes if recipe.role != "vector"]
    return Rounding({name: (r, _mxfp6) for r in matrices for name in r.parameters if name not in tables})


def _mxfp6(rows: np.ndarray) -> np.ndarray:
    """The OCP microscaling format: 32 E2M3 values share a power of two. The compiler's choice of blocks is
    not documented, so this is an estimate."""
    width = rows.shape[1]
    blocks = np.pad(rows, ((0, 0), (0, -width % _MX_BLOCK))).reshape(-1, _MX_BLOCK)
    _, exponent = np.frexp(np.abs(blocks).max(1, keepdims=True))
    scale = np.ldexp(np.float32(1), np.maximum(exponent - 1 - _E2M3_TOP_EXPONENT, -126))
    levels = (blocks / scale).clip(-_E2M3_MAX, _E2M3_MAX).astype(ml_dtypes.float6_e2m3fn)
    return (levels.astype(np.float32) * scale).reshape(len(rows), -1)[:, :width]
