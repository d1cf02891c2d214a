"""x cos + rotate_half(x) sin on [batch, heads, seq, width] becomes the Rotate kernel on [batch, seq, all]."""

from typing import Any

import onnx_ir as ir

from stages.graph.builder import Builder, constant
from stages.graph.patterns import Bindings, matches
from stages.graph.recipe import KERNELS

_HALVES = (
    "Concat",
    ("Neg", ("Slice", "x", "high_start", "high_stop", "axis", "step")),
    ("Slice", "x", "low_start", "low_stop", "axis", "step"),
)
_ROTATION = (
    "Add",
    ("Mul", "x", ("Reshape", "cos", "cos_shape")),
    ("Mul", _HALVES, ("Reshape", "sin", "sin_shape")),
)


def find_rotation(op: Builder, node: ir.Node) -> ir.Value | None:
    bound = next(filter(_is_rotation, matches(_ROTATION, node.outputs[0])), None)
    if bound is None:
        return None
    x: Any = bound["x"]
    batch, heads, length, width = x.shape

    def shaped(value: ir.Value, *shape: Any) -> ir.Value:
        value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape([batch, length, *shape])
        return value

    by_token = shaped(op.Transpose(x, perm=[0, 2, 1, 3]), heads, width)
    flat = shaped(op.Reshape(by_token, [0, 0, heads * width]), heads * width)
    turned = op.Rotate(flat, bound["cos"], bound["sin"], domain=KERNELS, heads=heads, width=width)
    by_head = shaped(op.Reshape(shaped(turned, heads * width), [0, 0, heads, width]), heads, width)
    return op.Transpose(by_head, perm=[0, 2, 1, 3])


def _is_rotation(bound: Bindings) -> bool:
    shape = bound["x"].shape
    if shape is None or len(shape) != 4 or not isinstance(shape[3], int) or not isinstance(shape[1], int):
        return False
    per_token = ir.Shape([shape[0], shape[2], shape[3]])
    numbers = [constant(bound[name]) for name in ("low_start", "low_stop", "high_start", "axis", "step")]
    found = [None if number is None else number.item() for number in numbers]
    half = shape[3] // 2
    return found == [0, half, half, 3, 1] and bound["cos"].shape == bound["sin"].shape == per_token
