"""Tells which values of a program's graph are floats, and where they come from, across the layers' calls."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import onnx_ir as ir

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.layers import LAYERS, layer_calls

_VIEWS = {"Cast", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_MOVES = _VIEWS | {"Concat", "Expand", "Flatten", "GatherElements", "GatherND", "Neg", "Pad"}
_MOVES |= {"ReduceMax", "ScatterND", "Split", "Tile", "TopK", "Transpose", "Where"}
_NO_FLOATS = {"ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less"}
_NO_FLOATS |= {"LessOrEqual", "NonZero", "Shape"}

Edit = Callable[[GraphBuilder, ir.Value], ir.Value]


def only_moves(node: ir.Node) -> bool:
    """Return whether the node's results are some of its operands' numbers, so that it rounds nothing."""
    return (node.op_type in _MOVES and node.op_type != "Cast") or node.op_type.startswith("Ctx")


def node_name(node: ir.Node) -> str:
    """Return what the compiler's node precision file calls the node."""
    return str(node.outputs[0].name)


def edit_input(op: GraphBuilder, node: ir.Node, index: int, edit: Edit) -> ir.Value:
    """Give the node an edited value in place of one of its operands, and return that value."""
    op, old = op.nested(), node.inputs[index]
    assert old is not None
    node.replace_input_with(index, new := edit(op, old))
    node.prepend(op.nodes)
    return new


class Values:
    """Describes the values of the main graph and of the layers' functions that it calls."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._arguments: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        functions = {}
        for call in layer_calls(model.graph).values():
            function = functions[call.op_type] = model.functions[call.op_identifier()]
            for parameter, argument in zip(function.inputs, call.inputs, strict=True):
                assert argument is not None
                self._arguments[parameter].append(argument)
        self.functions: list[ir.Function] = list(functions.values())
        self.graphs = [model.graph, *(function.graph for function in self.functions)]
        self.floats: set[ir.Value] = set()
        """The values of type float32."""
        self._typed: set[ir.Graph] = set()
        self._find_floats(model.graph)

    def origins(self, value: ir.Value) -> Iterator[ir.Value]:
        """Yield what the value is a part or a cast of. Inside a function, each call gives one."""
        while (node := value.producer()) is not None and node.op_type in _VIEWS and node.inputs[0]:
            value = node.inputs[0]
        if value not in self._arguments:
            yield value
        for argument in self._arguments.get(value, ()):
            yield from self.origins(argument)

    def is_stored_as(self, value: ir.Value, dtype: ir.DataType) -> bool:
        """Return whether the value holds only numbers that the export stores in this type."""
        return all(origin.dtype == dtype for origin in self.origins(value))

    def _find_floats(self, graph: ir.Graph) -> None:
        self._typed.add(graph)
        for value in (*graph.inputs, *graph.initializers.values()):
            if value.dtype == ir.DataType.FLOAT or self._arguments.get(value, [None])[0] in self.floats:
                self.floats.add(value)
        for node in graph:
            self.floats.update(self._float_outputs(node))

    def _float_outputs(self, node: ir.Node) -> list[ir.Value]:
        if node.domain == LAYERS:
            body = self._model.functions[node.op_identifier()].graph
            if body not in self._typed:
                self._find_floats(body)
            return [
                out for out, inner in zip(node.outputs, body.outputs, strict=True) if inner in self.floats
            ]
        match node.op_type:
            case "Cast":
                is_float = node.attributes["to"].as_int() == ir.DataType.FLOAT
            case "Constant" | "ConstantOfShape":
                given = node.attributes.get("value")
                is_float = given is None or given.as_tensor().dtype == ir.DataType.FLOAT
            case name:
                is_float = name not in _NO_FLOATS and node.inputs[name == "Where"] in self.floats
        return list(node.outputs[: 1 if node.op_type == "TopK" else None]) if is_float else []
