"""Changes the type in which a graph of either dialect keeps its keys and values."""

from collections.abc import Iterator

import onnx_ir as ir

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.paging import PAGES
from stages.lib.ir.states import KEYS, VALUES

_NARROWING = "to_cache_type/"
_FLOAT_INPUTS = (0, 1, 2, 10, 11)
"""GroupQueryAttention takes its query, key, value, bias and sinks in the type of its cache."""


def narrow_caches(model: ir.Model) -> None:
    """Keep keys and values in float16. Our attention follows its ports, and the stock one needs casts."""
    for port in _ports(model):
        port.type = ir.TensorType(ir.DataType.FLOAT16)
    for function in model.functions.values():
        for node in [node for node in function if node.op_type == "GroupQueryAttention"]:
            before, after = GraphBuilder(f"{node.name}/{_NARROWING}"), GraphBuilder(f"{node.name}/")
            for index in _FLOAT_INPUTS:
                if (x := node.inputs[index]) is not None:
                    node.replace_input_with(index, before.Cast(x, to=ir.DataType.FLOAT16))
            readers, result = node.outputs[0].uses(), after.to_float(node.outputs[0])
            for reader, index in readers:
                reader.replace_input_with(index, result)
            function.insert_before(node, before.nodes)
            function.insert_after(node, after.nodes)


def widen_caches(model: ir.Model) -> bool:
    """Undo `narrow_caches`, and say whether there was anything to undo."""
    narrow = [port for port in _ports(model) if port.dtype == ir.DataType.FLOAT16]
    for port in narrow:
        port.type = ir.TensorType(ir.DataType.FLOAT)
    for function in model.functions.values():
        for node in function:
            if _NARROWING in str(node.name):
                node.attributes.add(ir.AttrInt64("to", ir.DataType.FLOAT))
    return bool(narrow)


def _ports(model: ir.Model) -> Iterator[ir.Value]:
    ports = *model.graph.inputs, *model.graph.outputs
    return (port for port in ports if str(port.name).partition(".")[0] in (KEYS.name, VALUES.name, PAGES))
