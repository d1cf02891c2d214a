"""Spares the host the copies that a product with gathered weights makes.

A device streams gathered weights into the product. ONNX Runtime first copies an expert's matrix for each
choice of it, which for one chunk of a real model is more than a host holds. So the host makes the same
products grouped by expert. Nothing else in the graph changes.
"""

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
    gather = node.inputs[1].producer() if node.doc_string == GATHERED_PRODUCT and node.inputs[1] else None
    if gather is None or gather.op_type != "Gather":
        return None
    stack, which = gather.inputs[0], op.Cast(gather.inputs[1], to=ir.DataType.INT64)
    _, order = op.TopK(which, op.Shape(which), largest=0, outputs=2)
    _, back = op.TopK(order, op.Shape(which), largest=0, outputs=2)
    experts, _, _, counts = op.Unique(which, outputs=4)
    groups = op.SplitToSequence(op.Gather(node.inputs[0], order), counts)

    body = op.nested()
    rows, expert = body.input("rows", ir.DataType.FLOAT), body.input("expert", ir.DataType.INT64)
    product = body.MatMul(rows, body.Gather(stack, expert))
    product.dtype = ir.DataType.FLOAT
    each_expert = op.SplitToSequence(experts, keepdims=0)
    products = op.SequenceMap(groups, each_expert, body=body.graph([rows, expert], [product]))
    result: ir.Value = op.Gather(op.ConcatFromSequence(products, axis=0), back)
    return result
