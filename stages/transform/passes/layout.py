"""Transposes, reshapes, joins and cuts that undo each other are dropped."""

from typing import Any

import onnx_ir as ir

from stages.lib.ir.builder import GraphBuilder, attributes, constant


def cancel_layout(op: GraphBuilder, node: ir.Node) -> ir.Value | None:
    """Return the source of two reshapes or two transposes that undo each other, or None."""
    inner: Any = node.inputs[0].producer() if node.inputs and node.inputs[0] is not None else None
    if inner is None or inner.op_type != node.op_type:
        return None
    source = inner.inputs[0]
    if node.op_type == "Reshape" and source.shape is not None and source.shape == node.outputs[0].shape:
        return source
    if node.op_type == "Transpose" and "perm" in inner.attributes and "perm" in node.attributes:
        order = [attributes(inner)["perm"][axis] for axis in attributes(node)["perm"]]
        return source if order == sorted(order) else None
    return None


def cancel_cut(op: GraphBuilder, node: ir.Node) -> ir.Value | None:
    """Return the first part of a Concat where a Slice takes it back, as filling a tensor in parts does."""
    joined: Any = node.inputs[0].producer() if node.op_type == "Slice" and node.inputs[0] else None
    if joined is None or joined.op_type != "Concat" or joined.inputs[0].shape is None:
        return None
    first, axis = joined.inputs[0], attributes(joined)["axis"]
    bounds = [None if (number := constant(x)) is None else number.item() for x in node.inputs[1:]]
    return first if bounds == [0, first.shape[axis], axis] else None
