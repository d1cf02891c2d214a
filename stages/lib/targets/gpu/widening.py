"""Edits a graph to compute in float32, for validation and for adapters that lack fp16."""

import onnx_ir as ir

from stages.lib.ir.builder import GraphBuilder
from stages.lib.quantize.blocks import Blocks
from stages.lib.targets.gpu.lowerings.experts import PLAIN_BLOCK, in_plain_blocks

_SCALES_AND_ZERO_POINTS = ((3, 11), (6, 12), (9, 13))
"""Which of QMoE's inputs these are, for each of its three matrices."""


def widen_floats(model: ir.Model) -> bool:
    """Make fp16 products float32 ones, and say whether there were any. Weights and caches widen too."""
    casts = [node for node in _nodes(model) if node.op_type == "Cast"]
    narrowing = [node for node in casts if node.attributes["to"].as_int() == ir.DataType.FLOAT16]
    for node in narrowing:
        node.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
    for port in (*model.graph.inputs, *model.graph.outputs):
        if port.dtype == ir.DataType.FLOAT16:
            port.dtype = ir.DataType.FLOAT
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
    rounded += [_shorten_blocks(node) for node in _nodes(model) if node.op_type == "QMoE"]
    return widen_floats(model) or any(rounded)


def _shorten_blocks(qmoe: ir.Node) -> bool:
    """No attribute keeps QMoE from rounding its activations to int8, but short blocks do."""
    bits, size = (qmoe.attributes[name].as_int() for name in ("expert_weight_bits", "block_size"))
    if size == PLAIN_BLOCK:
        return False
    op, scheme = GraphBuilder(f"{qmoe.name}/plain/"), Blocks(4 if bits == 4 else 8, size)
    inputs = dict(enumerate(qmoe.inputs))
    for pair in _SCALES_AND_ZERO_POINTS:
        if given := {index: value for index in pair if (value := inputs.get(index)) is not None}:
            for index, value in zip(given, in_plain_blocks(op, scheme, *given.values()), strict=True):
                qmoe.replace_input_with(index, value)
    qmoe.attributes["block_size"] = ir.AttrInt64("block_size", PLAIN_BLOCK)
    assert qmoe.graph is not None
    qmoe.graph.insert_before(qmoe, op.nodes)
    return True


def _nodes(model: ir.Model) -> list[ir.Node]:
    return [node for body in (model.graph, *model.functions.values()) for node in body]
