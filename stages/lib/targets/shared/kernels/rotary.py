"""Lowers rotary position embeddings."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import Value

from stages.lib.ir.scope import Scope

_DIGITS = 3
_FEWEST_POSITIONS = 1 << 21


def angles(
    op: Scope,
    position_ids: Value,
    *,
    frequencies: Sequence[float],
    axes: Sequence[int],
    scale: float,
    positions: int,
) -> tuple[Value, Value]:
    """Return the cos and sin [batch, seq, width] of positions [axes, batch, seq].

    fp16 cannot hold an angle of thousands of radians. So a position is written as three digits. Each digit's
    cos and sin are looked up in small tables, and combined by the formulas for a sum of angles.
    """
    base = math.ceil(max(positions, _FEWEST_POSITIONS) ** (1 / _DIGITS))
    by_digit = []
    for unit in (base**power for power in range(_DIGITS)):
        digit = op.Mod(op.Div(position_ids, unit), base)
        radians = np.outer(np.arange(base) * unit, frequencies)
        by_digit.append([op.Gather(_table(function, radians), digit) for function in (math.cos, math.sin)])
    cos, sin = by_digit[0]
    for c, s in by_digit[1:]:
        cos, sin = op.Sub(op.Mul(cos, c), op.Mul(sin, s)), op.Add(op.Mul(sin, c), op.Mul(cos, s))
    count = max(axes) + 1
    own_axis = np.equal.outer(np.arange(count), axes) * scale
    cos, sin = (
        op.Einsum(op.cut(table, 0, 0, count), own_axis, equation="absd,ad->bsd") for table in (cos, sin)
    )
    return cos, sin


def _table(function: Callable[[float], float], radians: np.ndarray) -> np.ndarray:
    """Tabulate the function without NumPy's own cos and sin, whose last bit depends on the processor."""
    return np.vectorize(function)(radians)


def rotate(op: Scope, x: Value, cos: Value, sin: Value, *, heads: int, width: int, turned: int = 0) -> Value:
    """Rotate the first `turned` columns of each head, or all of them."""
    half = (turned or width) // 2
    sizes = [half, half, width - 2 * half][: 2 + (2 * half < width)]
    low, high, *rest = op.Split(op.Reshape(x, [0, 0, heads, width]), sizes, axis=3, outputs=len(sizes))
    cos, sin = (op.Unsqueeze(op.cut(table, 2, 0, half), [2]) for table in (cos, sin))
    pair = op.Sub(op.Mul(low, cos), op.Mul(high, sin)), op.Add(op.Mul(high, cos), op.Mul(low, sin))
    return op.Reshape(op.Concat(*pair, *rest, axis=3), [0, 0, heads * width])
