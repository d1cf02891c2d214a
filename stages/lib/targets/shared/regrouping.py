"""Spares the host the copies that a product with gathered weights makes.

A device streams gathered weights into the product. ONNX Runtime first copies an expert's matrix for each
choice of it, which for one chunk of a real model is more than a host holds. So the host makes the same
products grouped by expert. Nothing else in the graph changes.
"""

from typing import Any

import onnx
import onnx_ir as ir

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.patterns import rewrite
from stages.lib.targets.shared.kernels.experts import GATHERED_PRODUCT


def regrouped(graph: bytes) -> bytes:
    """Return the serialised model, with each of its gathered products grouped by expert."""
    if GATHERED_PRODUCT.encode() not in graph:
        return graph
    model = ir.from_proto(onnx.load_model_from_string(graph))
    for function in model.functions.values():
        rewrite(function.graph, _by_expert)
    serialised: bytes = ir.to_proto(model).SerializeToString()
    return serialised


def _by_expert(op: GraphBuilder, node: ir.Node) -> ir.Value | None:
    if node.doc_string != GATHERED_PRODUCT or (chosen := _chosen_experts(node.inputs[1])) is None:
        return None
    which = op.Cast(chosen, to=ir.DataType.INT64)
    _, order = op.TopK(which, op.Shape(which), largest=0, outputs=2)
    _, back = op.TopK(order, op.Shape(which), largest=0, outputs=2)
    experts, _, _, counts = op.Unique(which, outputs=4)
    groups = op.SplitToSequence(op.Gather(node.inputs[0], order), counts)

    body = op.nested()
    rows, expert = body.input("rows", ir.DataType.FLOAT), body.input("expert", ir.DataType.INT64)
    product = body.MatMul(rows, _for_one_expert(body, node.inputs[1], {chosen: body.Unsqueeze(expert, [0])}))
    product.dtype = ir.DataType.FLOAT
    each_expert = op.SplitToSequence(experts, keepdims=0)
    products = op.SequenceMap(groups, each_expert, body=body.graph([rows, expert], [product]))
    result: ir.Value = op.Gather(op.ConcatFromSequence(products, axis=0), back)
    return result


def _chosen_experts(matrices: ir.Value | None) -> ir.Value | None:
    """Return the indices by which the matrices were gathered, before whatever unpacks them."""
    while matrices is not None and (node := matrices.producer()) is not None and node.inputs:
        if node.op_type == "Gather":
            return node.inputs[1]
        matrices = node.inputs[0]
    return None


def _for_one_expert(body: GraphBuilder, value: Any, known: dict[ir.Value, ir.Value]) -> Any:
    """Return the value for one expert, by copying into `body` the nodes that depend on the choice."""
    if value is not None and value not in known and (node := value.producer()) is not None:
        inputs = [_for_one_expert(body, operand, known) for operand in node.inputs]
        depends = any(new is not old for new, old in zip(inputs, node.inputs, strict=True))
        known[value] = body.emit(node.op_type, *inputs, **node.attributes) if depends else value
    return known.get(value, value)
