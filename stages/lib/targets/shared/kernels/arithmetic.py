"""Lowers the small kernel ops that have no state."""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.scope import Scope

_LEAST_EXPONENT = -80.0
"""Qualcomm's Exp for Hexagon gives arbitrary numbers below -88. The power of this is as good as 0."""
_LEAST_PEAK = 2.0**-10
_SERIES_TERMS = 6
"""With this many, the series in `softplus` is as exact as float32."""
_SATURATED = 10.0
"""Past this the tanh in GELU is 1, and soon after a cube overflows fp16."""


def rms_norm(op: GraphBuilder, x: Value, weight: Any, *, epsilon: Any) -> Value:
    """Scale each row to a largest magnitude of 1 first, so that no square overflows fp16 or vanishes in it.

    A device may divide through a reciprocal, and flush that of a large number to 0. So it goes in two halves.
    """
    peak = op.at_least(op.ReduceMax(op.at_least(x, op.Neg(x)), axes=[-1]), _LEAST_PEAK)
    half = op.Div(1.0, op.Sqrt(peak))
    x, floor = (op.Mul(op.Mul(each, half), half) for each in (x, op.Sqrt(epsilon)))
    mean = op.ReduceMean(op.Mul(x, x), axes=[-1])
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean, op.Mul(floor, floor)))), weight)


def exp(op: GraphBuilder, x: Value, *, outputs: int = 1) -> Value:
    """Return the power of an `x` that may be very negative."""
    return op.Exp(op.at_least(x, _LEAST_EXPONENT))


def softplus(op: GraphBuilder, x: Value, *, outputs: int = 1) -> Value:
    """Return max(x, 0) + log(1 + e), where e is exp(-|x|). Qualcomm's own for Hexagon is off by 0.01 near 0.

    In fp16 the sum 1 + e would lose a small e, which is what makes a slow decay. So the logarithm is the
    series of 2 atanh(e / (2 + e)).
    """
    small = exp(op, op.at_most(x, op.Neg(x)))
    ratio = op.Div(small, op.Add(small, 2.0))
    square, series = op.Mul(ratio, ratio), op.value(2 / (2 * _SERIES_TERMS - 1))
    for term in reversed(range(_SERIES_TERMS - 1)):
        series = op.Add(op.Mul(series, square), 2 / (2 * term + 1))
    return op.Add(op.at_least(x, 0.0), op.Mul(series, ratio))


SAFE_POWERS: dict[str, Callable[..., Value]] = {"Exp": exp, "Softplus": softplus}
"""A dialect for a device in fp16 takes these as its rewrites of what a model's own code uses."""


def gelu(op: Scope, x: Value, *, tanh: int) -> Value:
    if tanh:
        near, gain = op.at_least(op.at_most(x, _SATURATED), -_SATURATED), math.sqrt(2 / math.pi)
        curve = op.Tanh(op.Mul(near, op.Add(op.Mul(op.Mul(near, near), 0.044715 * gain), gain)))
    else:
        curve = op.Erf(op.Mul(x, math.sqrt(0.5)))
    return op.Mul(op.Mul(x, 0.5), op.Add(curve, 1.0))


def total(op: GraphBuilder, x: Value, *, rank: int, axes: Sequence[int], keepdims: int) -> Value:
    """Sum with an Einsum, since a vendor's compiler may fail on a ReduceSum inside a function."""
    letters = string.ascii_lowercase[:rank]
    kept = "".join(letter for axis, letter in enumerate(letters) if axis not in axes)
    result = op.Einsum(x, equation=f"{letters}->{kept}")
    return op.Unsqueeze(result, sorted(axes)) if keepdims else result
