"""Edits a graph to compute in float32, for validation and for adapters that lack fp16."""

import onnx_ir as ir

from stages.lib.ir.builder import GraphBuilder


def widen_floats(model: ir.Model) -> bool:
    """Make fp16 products float32 ones, and say whether there were any. The weights widen as they load."""
    casts = [node for node in _nodes(model) if node.op_type == "Cast"]
    narrowing = [node for node in casts if node.attributes["to"].as_int() == ir.DataType.FLOAT16]
    for node in narrowing:
        node.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
    op = GraphBuilder("widened/")
    for weight in model.graph.initializers.values():
        if weight.const_value is not None and weight.const_value.dtype == ir.DataType.FLOAT16:
            uses, wide = list(weight.uses()), op.to_float(weight)
            for reader, index in uses:
                reader.replace_input_with(index, wide)
    model.graph.insert_before(model.graph[0], op.nodes)
    return bool(narrowing)


def widen_activations(model: ir.Model) -> bool:
    """Make every product take float32 activations, and say whether any did not."""
    rounded = [node.attributes.pop("accuracy_level", None) is not None for node in _nodes(model)]
    return widen_floats(model) or any(rounded)


def _nodes(model: ir.Model) -> list[ir.Node]:
    return [node for body in (model.graph, *model.functions.values()) for node in body]
