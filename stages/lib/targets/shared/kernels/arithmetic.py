"""Lowers the small kernel ops that have no state."""

import math
import string
from collections.abc import Sequence
from typing import Any

from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.scope import Scope

_SATURATED = 10.0
"""Past this the tanh in GELU is 1, and soon after a cube overflows fp16."""


def rms_norm(op: GraphBuilder, x: Value, weight: Any, *, epsilon: Any) -> Value:
    mean = op.ReduceMean(op.Mul(x, x), axes=[-1])
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean, epsilon))), weight)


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
