"""Products with constant matrices, and look-ups in them."""

import math
from dataclasses import replace

from onnx_ir import Value

from stages.lib.ir.scope import Scope
from stages.lib.ir.weight_spec import WeightSpec

MAX_MATRIX_ELEMENTS = 1 << 26
"""A matrix is transposed in memory as it is written, so a larger one is stored as several."""


def linear(op: Scope, x: Value, matrix: WeightSpec, bias: WeightSpec | None = None) -> Value:
    weight = replace(op.weight(matrix), transposed=True)
    count, pieces = matrix.shape[0], math.ceil(math.prod(matrix.shape) / MAX_MATRIX_ELEMENTS)
    if pieces == 1:
        result = op.MatMul(x, op.floats(weight))
    else:
        step = math.ceil(count / pieces / 128) * 128
        spans = [(start, min(start + step, count)) for start in range(0, count, step)]
        result = op.Concat(*(op.MatMul(x, op.floats(replace(weight, span=span))) for span in spans), axis=-1)
    return result if bias is None else op.Add(result, bias)


def embedding(op: Scope, ids: Value, table: WeightSpec) -> Value:
    return op.to_float(op.Gather(*op.parts(op.weight(table)), ids))
