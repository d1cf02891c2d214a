"""Lowers kernel ops to the portable forms, and to the operators for which the NPU has better ones.

The graph computes in float32, and the compiler narrows it to fp16. The NPU's own norm does not overflow where
a square would.

On the emulator, a square saturates past 255 and vanishes below 0.0002, and `Div` gives 0 for a divisor past
16384. The NPU's own `Softmax` is right for any finite scores.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.scope import Dialect, Scope
from stages.lib.ir.state_access import StateAccess
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.ir.weights import Weight
from stages.lib.quantize.blocks import Blocks
from stages.lib.quantize.precision import Role
from stages.lib.quantize.schemes import FP16
from stages.lib.targets.shared.contrib import products
from stages.lib.targets.shared.kernels import PORTABLE, arithmetic, tokens
from stages.lib.targets.shared.kernels.delta_rule import delta_rule
from stages.lib.targets.shared.kernels.experts import experts, plain_experts

NORM = "RMSNormalization"


class _WholeRows(StateAccess):
    def read_all(self, op: GraphBuilder, state: Value, slots: Value | None, places: Value) -> Value:
        """Leave the empty places as they are, since attention masks them."""
        return state if slots is None else op.Gather(state, op.Squeeze(slots, [1]))

    def read_slots(self, op: GraphBuilder, state: Value, slots: Value, name: str, *shape: int) -> Value:
        """For some shapes of state, the NPU's GatherND of several rows reads its indices wrongly."""
        return op.Gather(state, op.Squeeze(slots, [1]))


def _holds(role: Role, blocks: Blocks) -> bool:
    return blocks.size in (16, 32, 64, 128)


def _in_one_batch(op: GraphBuilder, x: Value, compute: Callable[[Value], Value]) -> Value:
    """Compute on the rows of `x` as [1, rows, width].

    With more than one batch, the compiler gets norms of some shapes wrong, and gives no warning. A quantised
    product must have three axes.
    """
    rows = op.Reshape(x, op.Concat([1, -1], op.dim(x, -1), axis=0))
    return op.Reshape(compute(rows), op.Concat(op.Shape(x, end=-1), [-1], axis=0))


def _rms_norm(op: GraphBuilder, x: Value, weight: Any, *, epsilon: float) -> Value:
    return _in_one_batch(op, x, lambda rows: op.emit(NORM, rows, weight, epsilon=epsilon))


def _linear(op: Scope, x: Value, matrix: WeightSpec, bias: WeightSpec | None = None) -> Value:
    return _in_one_batch(op, x, lambda rows: products.linear(op, rows, matrix, bias))


def _gelu(op: Scope, x: Value, *, tanh: int) -> Value:
    """The NPU has no Erf, and its own Gelu is always the exact one."""
    return arithmetic.gelu(op, x, tanh=tanh) if tanh else op.Gelu(x)


def _unpacked(op: GraphBuilder, weight: Weight, tensors: Sequence[Value]) -> Value:
    """Return, as [groups, in, out], the floats that gathered tensors of [groups, out, ...] stand for.

    A short last axis wastes most of each of the NPU's vectors, so that axis is `out` throughout.
    """
    blocks = weight.scheme
    assert isinstance(blocks, Blocks)
    (values, scales, *zeros), count = tensors, weight.shape[-1] // blocks.size

    def shaped(x: Value, *middle: int) -> Value:
        return op.Reshape(x, op.Concat([0, *middle], op.dim(values, 1), axis=0))

    def by_block(x: Value) -> Value:
        return op.Unsqueeze(op.cut(x, 1, 0, count), [2])

    def whole_numbers(packed: Value) -> Value:
        # Every step is exact in fp16. The NPU's Cast would misread the bytes.
        whole: Value = op.Transpose(op.DequantizeLinear(packed, 1.0, np.uint8(0)), perm=[0, 2, 1])
        if blocks.bits == 8:
            return whole
        high = op.Floor(op.Mul(whole, 1 / 16))
        return shaped(op.Concat(op.Sub(whole, op.Mul(high, 16.0)), high, axis=2), -1)

    zero = by_block(whole_numbers(zeros[0])) if zeros else float(blocks.middle)
    steps = op.Sub(shaped(whole_numbers(values), count, blocks.size), zero)
    return shaped(op.Mul(steps, by_block(op.Transpose(scales, perm=[0, 2, 1]))), -1)


def _embedding(op: Scope, ids: Value, table: WeightSpec) -> Value:
    if not isinstance((weight := op.weight(table)).scheme, Blocks):
        return op.Gather(table, ids)
    in_one_group = op.Reshape(ids, [1, -1])
    columns = _unpacked(op, weight, [op.Gather(part, in_one_group) for part in op.parts(weight)])
    return op.Reshape(op.Transpose(columns, perm=[0, 2, 1]), op.Concat(op.Shape(ids), [-1], axis=0))


DIALECT = Dialect(
    kernels=PORTABLE
    | {
        "DeltaRule": partial(delta_rule, norm=_rms_norm),
        "Embedding": _embedding,
        "Experts": partial(experts, unpacked=_unpacked),
        "Gelu": _gelu,
        "LastToken": tokens.last_tokens,
        "Linear": _linear,
        "PlainExperts": partial(plain_experts, unpacked=_unpacked),
        "RmsNorm": _rms_norm,
    },
    rewrites=arithmetic.SAFE_POWERS,
    opset=23,
    holds=_holds,
    floats=FP16,
    state_access=_WholeRows(),
)
