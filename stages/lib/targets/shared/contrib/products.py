"""Lowers linear layers for a vendor's compiler that reads ONNX Runtime's MatMulNBits.

The scales and zero points are flat, as in QEfficient's graphs of AWQ and GPTQ models.
"""

import math
from dataclasses import replace

from onnx_ir import Value

from stages.lib.ir.scope import Scope
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.ir.weights import Weight
from stages.lib.quantize.blocks import Blocks
from stages.lib.targets.shared.contrib import CONTRIB
from stages.lib.targets.shared.kernels import linear as portable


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
        *op.parts(weight, (rows, width // blocks.size, blocks.size * blocks.bits // 8), *flat),
        domain=CONTRIB,
        N=rows,
        K=width,
        bits=blocks.bits,
        block_size=blocks.size,
    )
    return product if bias is None else op.Add(product, op.floats(replace(op.weight(bias), span=span)))
