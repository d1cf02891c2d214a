"""Makes a program's graph compute in bf16. No flag of the compiler does that, as one does for fp16."""

from collections.abc import Collection

import onnx
import onnx_ir as ir

from stages.errors import UnsupportedError
from stages.lib.ir.builder import OPSET, GraphBuilder
from stages.lib.targets.ai100.graph.operators import NORMS
from stages.lib.targets.ai100.precision.values import Edit, Values, edit_input

_FLOAT, _BF16 = ir.DataType.FLOAT, ir.DataType.BFLOAT16


def float32_nodes(values: Values) -> set[ir.Node]:
    """Return the nodes that stay in float32.

    Those that follow from constants and shapes do, so that the compiler folds an exact table of rotary
    angles. So do the operators that ONNX does not define for bf16, such as Conv, Einsum and TopK.
    """
    kept: set[ir.Node] = set()
    for graph in values.graphs:
        constants: set[ir.Value | None] = {None}
        for node in graph:
            if node.op_type == "Shape" or (not node.domain and constants.issuperset(node.inputs)):
                constants.update(node.outputs)
            if node.op_type != "Shape" and (node.outputs[0] in constants or not _takes_bf16(node)):
                kept.add(node)
    return kept


def convert_to_bf16(model: ir.Model, ports: Collection[str]) -> None:
    """Edit the model. Of its inputs and outputs, only these `ports` change their type."""
    values, op = Values(model), GraphBuilder("bf16/")
    if any(node.op_type in ("If", "Loop") for graph in values.graphs for node in graph):
        raise UnsupportedError("A graph with If or Loop cannot be built in bf16. Give precision=fp16.")
    kept = float32_nodes(values)
    for graph in values.graphs:
        is_main = graph is model.graph
        narrow = {port for port in (*graph.inputs, *graph.outputs) if not is_main or port.name in ports}
        _convert_graph(op, graph, values.floats, kept, narrow)
    for function in model.functions.values():
        if function.domain == NORMS:
            _wrap_in_casts(op, function.graph)


def _takes_bf16(node: ir.Node) -> bool:
    if node.domain:  # It calls a function.
        return True
    types = onnx.defs.get_schema(node.op_type, OPSET).type_constraints
    return any("tensor(bfloat16)" in each.allowed_type_strs for each in types)


def _convert_graph(
    op: GraphBuilder, graph: ir.Graph, floats: set[ir.Value], kept: set[ir.Node], narrow_ports: set[ir.Value]
) -> None:
    """Give each float its type, and cast it for the readers that take the other type."""
    for port in filter(floats.__contains__, (*graph.inputs, *graph.initializers.values())):
        port.type = ir.TensorType(_BF16 if port in narrow_ports else _FLOAT)
    wanted = {port: _BF16 if port in narrow_ports else _FLOAT for port in graph.outputs if port in floats}
    casts: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        dtype = _FLOAT if node in kept else _BF16
        for index, operand in enumerate(node.inputs if node.op_type not in ("Cast", "Shape") else ()):
            if operand in floats and operand.dtype != dtype:
                if operand not in casts:
                    casts[operand] = edit_input(op, node, index, _casting(dtype))
                node.replace_input_with(index, casts[operand])
        for result in filter(floats.__contains__, node.outputs):
            result.type = ir.TensorType(dtype)
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", dtype)
    for index, port in enumerate(list(graph.outputs)):
        if wanted.get(port, port.dtype) != port.dtype:
            _cast_output(op, graph, index, wanted[port])
    _remove_idle_casts(graph)


def _casting(dtype: ir.DataType) -> Edit:
    return lambda op, x: op.Cast(x, to=dtype)


def _cast_output(op: GraphBuilder, graph: ir.Graph, index: int, dtype: ir.DataType) -> None:
    op, old = op.nested(), graph.outputs[index]
    graph.outputs[index] = new = op.Cast(old, to=dtype)
    new.name, old.name, new.dtype, new.shape = old.name, new.name, dtype, old.shape
    node = old.producer()
    assert node is not None
    node.append(op.nodes)


def _remove_idle_casts(graph: ir.Graph) -> None:
    """A weight that is stored in bf16 is read as it is."""
    for node in [node for node in graph if node.op_type == "Cast"]:
        stored, result = node.inputs[0], node.outputs[0]
        if stored is not None and stored.is_initializer() and stored.dtype == result.dtype == _BF16:
            result.replace_all_uses_with(stored)
            graph.remove(node, safe=True)


def _wrap_in_casts(op: GraphBuilder, body: ir.Graph) -> None:
    """Let a function take and give bf16, and compute in float32 inside."""
    for parameter in body.inputs:
        for node, index in list(parameter.uses()):
            edit_input(op, node, index, _casting(_FLOAT))
    _cast_output(op, body, 0, _BF16)
