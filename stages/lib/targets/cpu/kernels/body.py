"""Finds and replaces patterns of nodes in the protobuf itself, since onnx_ir is slow to import."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from onnx import FunctionProto, GraphProto, NodeProto, helper, numpy_helper

DOMAIN = "pipeline.kernels"

Pattern = str | tuple[Any, ...]
"""A name binds any value, and the same one each time. A tuple is an op type and the patterns of its first
inputs. `"Conv as mixed"` binds the node's output as well."""
Bound = dict[str, str]


class Body:
    """Holds the nodes of a graph or a function while they are edited. Values go by their names."""

    def __init__(self, proto: GraphProto | FunctionProto) -> None:
        self._proto = proto
        self.nodes = list(proto.node)
        self._outputs = {getattr(output, "name", output) for output in proto.output}
        self._producers = {output: node for node in self.nodes for output in node.output if output}

    def each(self, *op_types: str) -> list[NodeProto]:
        return [node for node in self.nodes if node.op_type in op_types]

    def producer(self, value: str, op_type: str | None = None) -> NodeProto | None:
        """Return the node that gives a value, if there is one and it has the type that is asked for."""
        node = self._producers.get(value)
        return node if node is not None and op_type in (None, node.op_type) else None

    def __getitem__(self, value: str) -> NodeProto:
        return self._producers[value]

    def readers(self, value: str) -> list[NodeProto]:
        return [node for node in self.nodes if value in _reads(node)]

    def has_one_reader(self, value: str) -> bool:
        return value not in self._outputs and len(self.readers(value)) == 1

    def constant(self, value: str) -> Any:
        """Return the array that a Constant node gives, or None for any other value."""
        node = self.producer(value, "Constant")
        return None if node is None else numpy_helper.to_array(node.attribute[0].t)

    def match(self, pattern: Pattern, value: str, bound: Bound | None = None) -> Bound | None:
        """Return what the pattern's names stand for, or None if the value does not fit it."""
        bound = bound or {}
        if isinstance(pattern, str):
            return bound | {pattern: value} if bound.get(pattern, value) == value else None
        op_type, _, name = pattern[0].partition(" as ")
        if (node := self.producer(value, op_type)) is None or len(node.input) < len(pattern) - 1:
            return None
        for inputs in (node.input, node.input[::-1]) if op_type in ("Add", "Mul") else (node.input,):
            found = self.match(name, value, bound) if name else dict(bound)
            for operand, given in zip(pattern[1:], inputs, strict=False):
                found = None if found is None else self.match(operand, given, found)
            if found is not None:
                return found
        return None

    def find(self, pattern: tuple[Any, ...]) -> Iterator[tuple[NodeProto, Bound]]:
        """Yield each node that ends the pattern, with what the pattern's names stand for."""
        for node in self.each(pattern[0]):
            if (bound := self.match(pattern, node.output[0])) is not None:
                yield node, bound

    def replace(self, old: NodeProto, *new: NodeProto) -> None:
        """Put nodes in the place of one. They take over their outputs from whichever nodes gave them."""
        taken = {output for node in new for output in node.output}
        place = next(index for index, node in enumerate(self.nodes) if node is old)
        before, after = (
            [node for node in nodes if taken.isdisjoint(node.output)]
            for nodes in (self.nodes[:place], self.nodes[place + 1 :])
        )
        self.nodes = [*before, *new, *after]
        self._producers |= {output: node for node in new for output in node.output}

    def prune(self) -> None:
        """Drop the nodes that no output needs."""
        needed, kept = set(self._outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                needed.update(filter(None, _reads(node)))
                kept.append(node)
        self.nodes = kept[::-1]

    def write_back(self) -> None:
        self.prune()
        edited = GraphProto(node=self.nodes)
        del self._proto.node[:]
        self._proto.node.extend(edited.node)


def own_node(op_type: str, inputs: Iterable[str], outputs: Sequence[str], **attributes: Any) -> NodeProto:
    return helper.make_node(op_type, list(inputs), list(outputs), outputs[0], domain=DOMAIN, **attributes)


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def inputs(node: NodeProto, count: int) -> list[str]:
    """Return at least `count` inputs. An optional one that is left out has the empty name."""
    return [*node.input, *[""] * (count - len(node.input))]


def _reads(node: NodeProto) -> list[str]:
    """Return the node's inputs, and all values that are named in its subgraphs."""
    inner = [each for attribute in node.attribute for each in attribute.g.node]
    return [*node.input, *(value for each in inner for value in _reads(each))]
