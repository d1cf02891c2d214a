"""A rotation of the halves of [batch, heads, seq, width] becomes the Rotate op on [batch, seq, all]."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from stages.lib.ir.builder import GraphBuilder, attributes, constant
from stages.lib.ir.patterns import Bindings, matches
from stages.lib.ir.weight_spec import KERNELS

_COS, _SIN = ("Reshape", "cos", "cos_shape"), ("Reshape", "sin", "sin_shape")
# cos and sin are either as wide as the head, with each column twice, or half as wide.
_WHOLE = ("Add", ("Mul", "x", _COS), ("Mul", ("Concat", ("Neg", "high"), "low"), _SIN))
_BY_HALVES = (
    "Concat",
    ("Sub", ("Mul", "low", _COS), ("Mul", "high", _SIN)),
    ("Add", ("Mul", "high", _COS), ("Mul", "low", _SIN)),
)


def find_rotation(op: GraphBuilder, node: ir.Node) -> ir.Value | None:
    """Return the kernel op that computes the node's output, or None if the node ends no rotation."""
    for x, bound in _rotations(node.outputs[0]):
        return _rotate(op, x, bound)
    return None


def find_partial_rotation(op: GraphBuilder, node: ir.Node) -> ir.Value | None:
    """Find a rotation of each head's first columns, to which the rest are joined on again."""
    for parts in matches(("Concat", "turned", "rest"), node.outputs[0]):
        for front, bound in _rotations(parts["turned"]):
            if attributes(node)["axis"] == 3 and (x := _cut_in_two(front, parts["rest"])):
                return _rotate(op, x, bound, turned=front.shape[3])
    return None


def _rotations(value: Any) -> Iterator[tuple[Any, Bindings]]:
    for pattern, repeats in ((_WHOLE, 2), (_BY_HALVES, 1)):
        for bound in matches(pattern, value):
            x: Any = _cut_in_two(bound["low"], bound["high"])
            if x is None or bound.get("x", x) is not x or value.shape != x.shape:
                continue
            batch, heads, length, width = x.shape
            angles = ir.Shape([batch, length, repeats * width // 2])
            halves = bound["low"].shape == bound["high"].shape
            if halves and isinstance(heads, int) and bound["cos"].shape == bound["sin"].shape == angles:
                yield x, bound


def _cut_in_two(front: Any, back: Any) -> Any:
    """Return the tensor of four axes whose columns these are, or None if there is none."""
    (x, start), (other, middle) = _columns(front), _columns(back)
    if x is None or x is not other or len(x.shape) != 4 or front.shape[:3] != x.shape[:3]:
        return None
    return x if (start, middle, middle + back.shape[3]) == (0, front.shape[3], x.shape[3]) else None


def _columns(part: Any) -> tuple[Any, int]:
    """Return the tensor from which a run of columns was taken, and the index of the first of them."""
    node = part.producer()
    if node and node.op_type == "Split" and attributes(node)["axis"] in (3, -1):
        return node.inputs[0], sum(earlier.shape[-1] for earlier in node.outputs[: part.index()])
    if node and node.op_type == "Slice":
        start, _, axis, step = (None if (n := constant(x)) is None else n.item() for x in node.inputs[1:])
        if start is not None and (axis, step) == (3, 1):
            return node.inputs[0], start
    return None, 0


def _rotate(op: GraphBuilder, x: Any, bound: Bindings, turned: int | None = None) -> ir.Value:
    batch, heads, length, width = x.shape

    def shaped(value: ir.Value, *shape: Any) -> ir.Value:
        value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape([batch, length, *shape])
        return value

    by_token = shaped(op.Transpose(x, perm=[0, 2, 1, 3]), heads, width)
    flat = shaped(op.Reshape(by_token, [0, 0, heads * width]), heads * width)
    result = op.Rotate(
        flat, bound["cos"], bound["sin"], domain=KERNELS, heads=heads, width=width, turned=turned
    )
    by_head = shaped(op.Reshape(shaped(result, heads * width), [0, 0, heads, width]), heads, width)
    return op.Transpose(by_head, perm=[0, 2, 1, 3])
