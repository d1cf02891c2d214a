"""Products with constant matrices, and look-ups in them. A matrix that no buffer holds is split by rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.builder import END
from stages.lib.ir.scope import Scope
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.ir.weights import Weight
from stages.lib.quantize.blocks import Blocks
from stages.lib.quantize.precision import Role
from stages.lib.quantize.schemes import FP32, Scheme
from stages.lib.targets.gpu import options
from stages.lib.targets.shared.contrib import CONTRIB

_INT8_ACTIVATIONS = 4
"""The `accuracy_level` at which a quantised product uses the GPU's integer dot products."""


def holds(role: Role, blocks: Blocks) -> bool:
    """Return whether the lowerings take these blocks. Two 4-bit zero points in one byte limit them."""
    if blocks.zero_points and blocks.bits == 4 and role == "embedding":
        return False
    return blocks.size in (16, 32, 64, 128, 256)


def pieces(weight: Weight, most_rows: int = END) -> list[Weight]:
    """Cut a weight along its first axis into the fewest pieces that each fit a buffer, and `most_rows`.

    fp16 counts as float32, to which it is widened for validation and for an adapter that lacks it.
    """
    layout = weight.layout.values()
    size = max((4 if dtype.kind == "f" else dtype.itemsize) * math.prod(shape) for dtype, shape in layout)
    rows = len(weight.rows)
    if (step := min(most_rows, max(1, options.LARGEST_BUFFER * rows // size))) >= rows:
        return [weight]
    step = math.ceil(rows / math.ceil(rows / step))
    return [replace(weight, span=(start, min(start + step, rows))) for start in range(0, rows, step)]


def operands(op: Scope, weight: Weight) -> Sequence[Value]:
    """Return a matrix's tensors as `multiply` takes them."""
    rows, width = weight.shape
    if not isinstance(blocks := weight.scheme, Blocks):
        return op.parts(weight)
    return op.parts(weight, (rows, width // blocks.size, blocks.size * blocks.bits // 8))


def multiply(
    op: Scope, x: Value, matrix: Sequence[Value], scheme: Scheme, shape: tuple[int, int], bias: Any = None
) -> Value:
    """Multiply `x` by the transpose of a matrix of that shape. For floats, `x` must have two axes."""
    if isinstance(scheme, Blocks):
        values, scales, *zeros = matrix
        return op.MatMulNBits(
            *(x, values, scales, zeros[0] if zeros else None, None, bias),
            domain=CONTRIB,
            N=shape[0],
            K=shape[1],
            bits=scheme.bits,
            block_size=scheme.size,
            accuracy_level=_INT8_ACTIVATIONS,
        )
    if scheme == FP32:
        product = op.Gemm(x, *matrix, transB=1)
    else:
        product = op.to_float(op.Gemm(op.Cast(x, to=ir.DataType.FLOAT16), *matrix, transB=1))
    return product if bias is None else op.Add(product, bias)


def linear(op: Scope, x: Value, matrix: WeightSpec, bias: WeightSpec | None = None) -> Value:
    weight, (rows, width) = op.weight(matrix), matrix.shape
    is_quantised = isinstance(weight.scheme, Blocks)
    flat, products = x if is_quantised else op.Reshape(x, [-1, width]), []
    for piece in pieces(weight):
        own_bias = bias and op.floats(replace(op.weight(bias), span=piece.span))
        scheme: Scheme
        if matrix.role == "control" and not is_quantised:
            # It is small, and a rounded sum here would choose another expert.
            stored, scheme = [op.floats(piece)], FP32
        else:
            stored, scheme = list(operands(op, piece)), piece.scheme
        ordered = op.in_column_order(flat, piece)
        products.append(multiply(op, ordered, stored, scheme, (len(piece.rows), width), own_bias))
    result = products[0] if len(products) == 1 else op.Concat(*products, axis=-1)
    return result if is_quantised else op.Reshape(result, op.Concat(op.Shape(x, end=-1), [rows], axis=0))


def embedding(op: Scope, ids: Value, table: WeightSpec) -> Value:
    first, *others = pieces(op.weight(table))
    result = _look_up(op, op.Min(ids, first.rows[-1]) if others else ids, first)
    for piece in others:
        own = op.Sub(ids, piece.rows.start)
        found = _look_up(op, op.Min(op.Max(own, 0), len(piece.rows) - 1), piece)
        result = op.Where(op.Unsqueeze(op.Less(own, 0), [-1]), result, found)
    return result


def _look_up(op: Scope, ids: Value, table: Weight) -> Value:
    """Read the table in the shape that a product gives it, so that a tied one is on the device once."""
    values, *others = operands(op, table)
    if not isinstance(blocks := table.scheme, Blocks):
        return op.to_float(op.Gather(values, ids))
    scales, *zeros = (op.Unsqueeze(other, [2]) for other in others)
    by_block = op.GatherBlockQuantized(
        values, ids, scales, *zeros, domain=CONTRIB, bits=blocks.bits, block_size=blocks.size, quantize_axis=2
    )
    return op.Reshape(by_block, op.Concat(op.Shape(ids), [table.shape[1]], axis=0))
