"""Products with 4-bit weights.

A linear layer is a MatMulNBits with flat scales and zero points, as in QEfficient's graphs of AWQ and GPTQ
models. That operator takes one constant matrix, so experts are gathered while packed and then unpacked.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.scope import Scope
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.ir.weights import Weight
from stages.lib.quantize.blocks import Blocks
from stages.lib.quantize.precision import Role
from stages.lib.targets.ai100.graph.operators import CONTRIB
from stages.lib.targets.shared.kernels import linear as portable


def holds(role: Role, blocks: Blocks) -> bool:
    """Return whether the kernels take these blocks. An embedding is gathered from, so it stays in floats."""
    return role != "embedding" and blocks.bits == 4 and blocks.size in (16, 32, 64, 128)


def linear(op: Scope, x: Value, matrix: WeightSpec, bias: WeightSpec | None = None) -> Value:
    return linear_part(op, x, matrix, bias, start=0, stop=matrix.shape[0])


def linear_part(
    op: Scope, x: Value, matrix: WeightSpec, bias: WeightSpec | None = None, *, start: int, stop: int
) -> Value:
    if not isinstance(blocks := op.scheme(matrix), Blocks):
        return portable.linear_part(op, x, matrix, bias, start=start, stop=stop)
    span = None if stop - start == matrix.shape[0] else (start, stop)
    weight = Weight(matrix, blocks, span=span)
    rows, width = weight.shape
    flat = [(math.prod(shape),) for _, shape in weight.layout.values()][1 : 2 + blocks.zero_points]
    product: Value = op.MatMulNBits(
        op.in_column_order(x, weight),
        *op.parts(weight, (rows, width // blocks.size, blocks.size // 2), *flat),
        domain=CONTRIB,
        N=rows,
        K=width,
        bits=4,
        block_size=blocks.size,
    )
    return product if bias is None else op.Add(product, op.floats(replace(op.weight(bias), span=span)))


def unpacked(op: GraphBuilder, weight: Weight, tensors: Sequence[Value]) -> Value:
    """Return, as [experts, in, out], the floats that some experts' packed tensors stand for."""
    assert isinstance(weight.scheme, Blocks)
    (values, scales, *zeros), (_, rows, width), size = tensors, weight.shape, weight.scheme.size
    steps = op.Reshape(_nibbles(op, values), [0, rows, width // size, size])
    zero = float(weight.scheme.middle)
    if zeros:
        zero = op.Unsqueeze(
            op.cut(op.Reshape(_nibbles(op, zeros[0]), [0, rows, -1]), 2, 0, width // size), [3]
        )
    floats = op.Mul(op.Sub(steps, zero), op.Unsqueeze(scales, [3]))
    matrices: Value = op.Transpose(op.Reshape(floats, [0, rows, width]), perm=[0, 2, 1])
    return matrices


def _nibbles(op: GraphBuilder, packed: Value) -> Value:
    """Return the low and the high half of each byte along a fourth axis. Every step is exact in fp16."""
    packed = op.Unsqueeze(packed, [3])
    low = op.to_float(op.Mod(packed, np.uint8(16)))
    both: Value = op.Concat(low, op.Mul(op.Sub(op.to_float(packed), low), 1 / 16), axis=3)
    return both
