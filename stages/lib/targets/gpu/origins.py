"""Works out where each value of a graph comes from, and so whether it lies on the host or on the device."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from stages.lib.ir.builder import constant
from stages.lib.targets.gpu.options import HOST_INPUTS

Source = Literal["constant", "shape", "device"]
COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Where", *COMPARISONS}
_KEEP_SIZE = {"Cast", "Reshape", "Squeeze", "Unsqueeze"}
_TYPE_FROM_INPUT = {"Where": 1, "GatherBlockQuantized": 2}


@dataclass(frozen=True)
class ValueOrigin:
    """Describes a value. One that follows from shapes alone is worked out on the host."""

    source: Source
    dtype: ir.DataType | None
    is_single: bool = False
    """Whether it is known to have one element."""


class Origins(dict[ir.Value | None, ValueOrigin]):
    """Maps the values of a model, and of its functions, to their origins."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        for value in model.graph.initializers.values():
            assert value.const_value is not None
            self[value] = ValueOrigin("constant", value.const_value.dtype, value.const_value.size == 1)
        for value in model.graph.inputs:
            is_count = value.name in HOST_INPUTS
            self[value] = ValueOrigin("shape" if is_count else "device", value.dtype, is_count)
        self._nodes = list(self._follow(model.graph))

    def nodes(self, source: Source) -> list[ir.Node]:
        """Return the nodes whose results have that source."""
        return [node for node in self._nodes if self[node.outputs[0]].source == source]

    def _follow(self, graph: ir.Graph) -> Iterator[ir.Node]:
        for node in graph:
            if (function := self._model.functions.get(node.op_identifier())) is None:
                self.update((value, self._of(node, index)) for index, value in enumerate(node.outputs))
                yield node
                continue
            if function.outputs[0] not in self:
                given = zip(function.inputs, node.inputs, strict=True)
                self.update((own, self[value]) for own, value in given if value is not None)
                yield from self._follow(function.graph)
            self.update(zip(node.outputs, (self[own] for own in function.outputs), strict=True))

    def _of(self, node: ir.Node, output: int) -> ValueOrigin:
        kind, inputs = node.op_type, [self[value] for value in node.inputs if value is not None]
        if (array := constant(node.outputs[0])) is not None:
            return ValueOrigin("constant", ir.DataType.from_numpy(array.dtype), array.size == 1)
        if kind in ("Shape", "Size"):
            return ValueOrigin("shape", ir.DataType.INT64, kind == "Size")
        dtype, sources = _dtype(node, output, inputs), {each.source for each in inputs}
        # These read their sizes on the host, and write their results on the device.
        if "device" in sources or ("shape" in sources and kind in ("Range", "Expand", "ConstantOfShape")):
            return ValueOrigin("device", dtype)
        sized_by = inputs if kind in ELEMENTWISE else inputs[:1] if kind in _KEEP_SIZE else []
        is_single = all(each.is_single for each in sized_by) if sized_by else False
        is_single |= kind == "Gather" and inputs[1].is_single and inputs[0].source == "shape"
        return ValueOrigin("shape" if "shape" in sources else "constant", dtype, is_single)


def _dtype(node: ir.Node, output: int, inputs: list[ValueOrigin]) -> ir.DataType | None:
    if node.op_type == "Cast":
        return ir.DataType(node.attributes["to"].as_int())
    if node.op_type == "ConstantOfShape":
        return node.attributes["value"].as_tensor().dtype if node.attributes else ir.DataType.FLOAT
    if node.op_type in COMPARISONS:
        return ir.DataType.BOOL
    if node.op_type in ("ArgMax", "ArgMin") or (node.op_type, output) == ("TopK", 1):
        return ir.DataType.INT64
    return inputs[_TYPE_FROM_INPUT.get(node.op_type, 0)].dtype
