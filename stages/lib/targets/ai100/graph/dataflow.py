"""Walks a graph, its functions and its branches, tracking which values are known when compiling."""

from collections import ChainMap
from collections.abc import Iterable, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import onnx

from stages.lib.targets.ai100.graph import operators
from stages.lib.targets.ai100.graph.limits import (
    FP16_RULES,
    RULES,
    KnownValue,
    Source,
    tensor_faults,
    unproven_forms,
)

ValuesByName = MutableMapping[str, KnownValue]
ABSENT = KnownValue(Source.CONSTANT)
MAX_LITERAL_SIZE = 16
"""An integer constant of up to this many elements is read, since it may list axes or amounts."""
_INTEGERS = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)


class Walk:
    """Collects `faults`, each of which names its node, and the name of every node's first output."""

    def __init__(self, model: onnx.ModelProto, *, inlined: bool, in_fp16: bool) -> None:
        self.faults: dict[str, None] = {}
        self.unproven: dict[str, str] = {}
        """The forms that are not known to compile, each with the first node that has it."""
        self.outputs: set[str] = set()
        self._inlined, self._in_fp16 = inlined, in_fp16
        self._rules = RULES | FP16_RULES if in_fp16 else RULES
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self._calls: dict[tuple[Any, ...], list[KnownValue]] = {}
        types = (port.type.tensor_type.elem_type for port in model.graph.input)
        inputs = [KnownValue(Source.DATA, is_integer=each in _INTEGERS) for each in types]
        self._graph(model.graph, inputs, {}, "the main graph")

    def _graph(
        self, graph: onnx.GraphProto, inputs: Sequence[KnownValue], outer: ValuesByName, where: str
    ) -> list[KnownValue]:
        scope = ChainMap(dict(zip((each.name for each in graph.input), inputs, strict=False)), outer)
        for tensor in graph.initializer:
            scope[tensor.name] = _literal(tensor)
            self._report(
                f"Constant {tensor.name!r} in {where}", tensor_faults(tensor) if self._in_fp16 else ()
            )
        self._nodes(graph.node, scope, [*graph.input, *graph.value_info, *graph.output], where)
        return [scope.get(each.name, ABSENT) for each in graph.output]

    def _nodes(
        self,
        nodes: Iterable[onnx.NodeProto],
        scope: ValuesByName,
        types: Iterable[onnx.ValueInfoProto],
        where: str,
    ) -> None:
        tensors = ((each.name, each.type.tensor_type) for each in types)
        ranks = {name: len(tensor.shape.dim) for name, tensor in tensors if tensor.HasField("shape")}
        scope.update({name: replace(scope[name], rank=rank) for name, rank in ranks.items() if name in scope})
        for node in nodes:
            self.outputs.update(node.output[:1])
            label = f"Node {node.name or node.output[0]!r} ({node.op_type}) in {where}"
            self._report(
                label, (f"reads {n!r}, which nothing makes" for n in node.input if n and n not in scope)
            )
            inputs = [scope.get(name, ABSENT) for name in node.input]
            for name, value in zip(node.output, self._node(node, inputs, scope, label, where), strict=False):
                scope[name] = replace(value, rank=ranks[name]) if name in ranks else value

    def _node(
        self, node: onnx.NodeProto, inputs: list[KnownValue], scope: ValuesByName, label: str, where: str
    ) -> list[KnownValue]:
        if node.domain not in ((operators.CONTRIB,) if node.op_type == "MatMulNBits" else ("", "ai.onnx")):
            return self._call(node, inputs, label)
        attributes = {
            each.name: onnx.helper.get_attribute_value(each)
            for each in node.attribute
            if not each.ref_attr_name
        }
        self._report(label, self._faults(node.op_type, inputs, attributes))
        for form in unproven_forms(node.op_type, inputs, attributes):
            self.unproven.setdefault(form, label)
        if node.op_type == "Constant":
            return [_constant(attributes)]
        if node.op_type == "Shape":
            return [KnownValue(Source.CONSTANT, rank=1, is_integer=True)]
        if node.op_type == "If":
            branches = (
                self._graph(attributes[name], [], scope, where) for name in ("then_branch", "else_branch")
            )
            return [_joined([inputs[0], *either]) for either in zip(*branches, strict=True)]
        if node.op_type == "Loop":
            return self._loop(attributes["body"], inputs, scope, label, where)
        return [
            replace(_joined(inputs), is_integer=_gives_integers(node.op_type, index, inputs, attributes))
            for index in range(len(node.output))
        ]

    def _faults(self, op: str, inputs: list[KnownValue], attributes: dict[str, Any]) -> Iterable[str]:
        if op not in operators.STANDARD:
            yield "is an operator that the compiler does not support"
        for index, role in operators.CONSTANT_INPUTS.get(op, {}).items():
            source = inputs[index].source if index < len(inputs) else Source.CONSTANT
            if source is Source.DATA:
                yield f"takes its {role} from data, and the compiler needs a constant"
            elif source is Source.ARGUMENT and operators.NOT_FROM_ARGUMENTS.get(op) == index:
                yield f"takes its {role} from a function's argument, which needs hw.sub_functions=false"
        if op in self._rules:
            yield from self._rules[op](inputs, attributes)

    def _loop(
        self, body: onnx.GraphProto, inputs: list[KnownValue], scope: ValuesByName, label: str, where: str
    ) -> list[KnownValue]:
        """Walk a loop. The compiler unrolls one of constant length, so its counter is a constant."""
        carried = [KnownValue(value.source, value.rank) for value in inputs[1:]]
        while True:
            outputs = self._graph(body, [KnownValue(Source.CONSTANT, rank=0), *carried], scope, where)
            after = [
                replace(old, source=max(old.source, new.source))
                for old, new in zip(carried, outputs, strict=False)
            ]
            if after == carried:
                break
            carried = after
        if outputs[0].source is Source.DATA:
            self._report(label, ["decides from data whether to go on, and the compiler needs a constant"])
        return carried[1:] + [_joined([value]) for value in outputs[len(carried) :]]

    def _call(self, node: onnx.NodeProto, inputs: list[KnownValue], label: str) -> list[KnownValue]:
        key = (node.domain, node.op_type, node.overload)
        if key not in self._functions:
            self._report(label, [f"is of the domain {node.domain}, and the model has no function for it"])
        elif (count := operators.CUSTOM.get(key[:2])) is None:
            return self._function(key, inputs)
        elif len(inputs) != count:
            self._report(label, [f"has {len(inputs)} inputs, and the compiler's kernel takes {count}"])
        else:
            for inner in (each for each in self._functions[key].node if each.op_type not in operators.KNOWN):
                self.unproven.setdefault(
                    inner.op_type, f"Node {inner.output[0]!r} in function {node.op_type}"
                )
        return [_joined(inputs)] * len(node.output)

    def _function(self, key: tuple[str, str, str], inputs: list[KnownValue]) -> list[KnownValue]:
        """Walk a function once for each distinct call. Layers of one kind are all called alike."""
        if not self._inlined:
            inputs = [replace(value, source=max(value.source, Source.ARGUMENT)) for value in inputs]
        if (call := (key, *inputs)) not in self._calls:
            function = self._functions[key]
            scope = dict.fromkeys(function.input, ABSENT) | dict(zip(function.input, inputs, strict=False))
            self._nodes(function.node, scope, function.value_info, f"function {function.name}")
            self._calls[call] = [scope.get(name, ABSENT) for name in function.output]
        return self._calls[call]

    def _report(self, label: str, faults: Iterable[str]) -> None:
        self.faults.update(dict.fromkeys(f"{label} {fault}." for fault in faults))


def _joined(inputs: Sequence[KnownValue]) -> KnownValue:
    return KnownValue(max((value.source for value in inputs), default=Source.CONSTANT))


def _gives_integers(op: str, output: int, inputs: Sequence[KnownValue], attributes: dict[str, Any]) -> bool:
    """Say whether a node's output holds integers. A comparison of integers counts, since no Div reads one."""
    if op == "Cast":
        return attributes.get("to") in _INTEGERS
    return op == "ArgMax" or (op, output) == ("TopK", 1) or inputs[op == "Where"].is_integer


def _literal(tensor: onnx.TensorProto) -> KnownValue:
    rank = len(tensor.dims)
    if tensor.external_data:
        return KnownValue(Source.WEIGHT, rank)
    integral = tensor.data_type in _INTEGERS
    if integral and rank <= 1 and sum(tensor.dims) <= MAX_LITERAL_SIZE:
        integers = tuple(onnx.numpy_helper.to_array(tensor).ravel().tolist())
        return KnownValue(Source.CONSTANT, rank, integers, is_integer=True)
    return KnownValue(Source.CONSTANT, rank, is_integer=integral)


def _constant(attributes: dict[str, Any]) -> KnownValue:
    if "value" in attributes:
        return _literal(attributes["value"])
    if "value_int" in attributes:
        return KnownValue(Source.CONSTANT, 0, (attributes["value_int"],), is_integer=True)
    if "value_ints" in attributes:
        return KnownValue(Source.CONSTANT, 1, tuple(attributes["value_ints"]), is_integer=True)
    return KnownValue(Source.CONSTANT)
