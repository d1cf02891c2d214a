"""Products with constant matrices, and look-ups in them."""

import math
from dataclasses import replace

from onnx_ir import Value

from stages.lib.ir.scope import Scope
from stages.lib.ir.weight_spec import WeightSpec

MAX_MATRIX_ELEMENTS = 1 << 26
"""A matrix is transposed in memory as it is written, so a larger one is stored as several."""


def linear(op: Scope, x: Value, matrix: WeightSpec, bias: WeightSpec | None = None) -> Value:
    return linear_part(op, x, matrix, bias, start=0, stop=matrix.shape[0])


def linear_part(
    op: Scope, x: Value, matrix: WeightSpec, bias: WeightSpec | None = None, *, start: int, stop: int
) -> Value:
    """Return some columns of a linear layer's result, from weights that are stored apart from the others."""

    def rows(spec: WeightSpec, start: int, stop: int) -> Value:
        span = None if stop - start == spec.shape[0] else (start, stop)
        return op.floats(replace(op.weight(spec), transposed=spec is matrix, span=span))

    pieces = math.ceil((stop - start) * matrix.shape[1] / MAX_MATRIX_ELEMENTS)
    step = math.ceil((stop - start) / pieces / 128) * 128
    products = [op.MatMul(x, rows(matrix, at, min(at + step, stop))) for at in range(start, stop, step)]
    result = products[0] if len(products) == 1 else op.Concat(*products, axis=-1)
    return result if bias is None else op.Add(result, rows(bias, start, stop))


def embedding(op: Scope, ids: Value, table: WeightSpec) -> Value:
    return op.to_float(op.Gather(*op.parts(op.weight(table)), ids))
