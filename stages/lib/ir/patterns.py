"""Finds a pattern of nodes in a graph, and puts other nodes in its place."""

from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir

from stages.lib.ir.builder import GraphBuilder

Pattern = str | tuple[Any, ...]
"""A name binds any value, and the same one each time. A tuple is an op type and its inputs' patterns."""
Bindings = dict[str, ir.Value]
Rule = Callable[[GraphBuilder, ir.Node], ir.Value | None]

_COMMUTATIVE = {"Add", "Mul"}


def matches(pattern: Pattern, value: ir.Value | None, bound: Bindings | None = None) -> Iterator[Bindings]:
    """Yield the bindings of every way in which `value` fits the pattern."""
    bound = bound or {}
    if value is None:
        return
    if isinstance(pattern, str):
        if bound.get(pattern, value) is value:
            yield {**bound, pattern: value}
        return
    op_type, *operands = pattern
    node = value.producer()
    if node is None or node.op_type != op_type or len(node.inputs) != len(operands):
        return
    yield from _match_all(operands, list(node.inputs), bound)
    if op_type in _COMMUTATIVE:
        yield from _match_all(operands, list(node.inputs)[::-1], bound)


def _match_all(patterns: list[Pattern], values: list[ir.Value | None], bound: Bindings) -> Iterator[Bindings]:
    if not patterns:
        yield bound
        return
    for first in matches(patterns[0], values[0], bound):
        yield from _match_all(patterns[1:], values[1:], first)


def rewrite(graph: ir.Graph, rule: Rule) -> None:
    """Offer each node to `rule`, which gives the value to use for the node's first output, or None."""
    for node in list(graph):
        op = GraphBuilder(f"{node.name}/")
        old, new = node.outputs[0], rule(op, node)
        if new is not None:
            graph.insert_before(node, op.nodes)
            replace(old, new)
    prune(graph)


def replace(old: ir.Value, new: ir.Value) -> None:
    """Make every reader of `old` read `new`, which inherits its shape if it has none."""
    if new.shape is None:
        new.shape, new.type = old.shape, old.type
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def prune(graph: ir.Graph) -> None:
    """Drop the nodes that no output needs."""
    for node in reversed(graph):
        if not any(output.uses() or output.is_graph_output() for output in node.outputs):
            for inner in ir.traversal.RecursiveGraphIterator(ir.GraphView([], [], nodes=[node])):
                inner.resize_inputs(0)
            graph.remove(node)
