"""Rotary position embeddings."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import Value

from stages.lib.ir.scope import Scope

_DIGITS = 3
_FEWEST_POSITIONS = 1 << 21


def angles(
    op: Scope,
    places: Value,
    *,
    frequencies: Sequence[float],
    axes: Sequence[int],
    scale: float,
    positions: int,
) -> tuple[Value, Value]:
    """Cosines and sines [batch, seq, width] of positions [axes, batch, seq].

    fp16 cannot hold an angle of thousands of radians. So a position is written as three digits, each digit's
    wave is looked up in a small table, and the waves are combined by the formulas for a sum of angles.
    """
    base = math.ceil(max(positions, _FEWEST_POSITIONS) ** (1 / _DIGITS))
    waves = []
    for unit in (base**power for power in range(_DIGITS)):
        digit = op.Mod(op.Div(places, unit), base)
        turned = np.outer(np.arange(base) * unit, frequencies)
        waves.append([op.Gather(_table(wave, turned), digit) for wave in (math.cos, math.sin)])
    cos, sin = waves[0]
    for c, s in waves[1:]:
        cos, sin = op.Sub(op.Mul(cos, c), op.Mul(sin, s)), op.Add(op.Mul(sin, c), op.Mul(cos, s))
    count = max(axes) + 1
    own_axis = np.equal.outer(np.arange(count), axes) * scale
    cos, sin = (
        op.Einsum(op.cut(wave, 0, 0, count), own_axis, equation="absd,ad->bsd") for wave in (cos, sin)
    )
    return cos, sin


def _table(wave: Callable[[float], float], turned: np.ndarray) -> np.ndarray:
    """Not NumPy's own waves, whose last bit depends on the processor."""
    return np.vectorize(wave)(turned)


def rotate(op: Scope, x: Value, cos: Value, sin: Value, *, heads: int, width: int, turned: int = 0) -> Value:
    """Turn the first `turned` columns of each head, or all of them."""
    half = (turned or width) // 2
    sizes = [half, half, width - 2 * half][: 2 + (2 * half < width)]
    low, high, *rest = op.Split(op.Reshape(x, [0, 0, heads, width]), sizes, axis=3, outputs=len(sizes))
    cos, sin = (op.Unsqueeze(op.cut(wave, 2, 0, half), [2]) for wave in (cos, sin))
    pair = op.Sub(op.Mul(low, cos), op.Mul(high, sin)), op.Add(op.Mul(high, cos), op.Mul(low, sin))
    return op.Reshape(op.Concat(*pair, *rest, axis=3), [0, 0, heads * width])
