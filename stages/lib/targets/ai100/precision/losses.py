"""Edits a graph so that it reports what fp16 would cost each node, while it computes in float32.

Each node is judged alone, on exact operands. So one node's error never spreads to the next, and cannot
make a router choose other experts.
"""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.layers import LAYERS, layer_calls
from stages.lib.targets.ai100.precision.simulation import round_to
from stages.lib.targets.ai100.precision.values import Values, node_name, only_moves
from stages.lib.targets.shared.instruments import add_layer_output

LARGEST = 40000.0
"""A value beyond this counts as an overflow. It is short of fp16's range, since other text gives others."""
MAX_LOSS = 0.01
"""The share of its result that a node may lose. This is twenty times what rounding the result can lose."""
_MASKED = -(2.0**14)
"""A value below this is taken for a masked score. It would drown the others, so only its overflow counts."""
_LOSS, _FP16 = "loss", ir.DataType.FLOAT16


class Losses:
    """Adds ports to a model, and sums up what they report over many runs."""

    def __init__(self, model: ir.Model) -> None:
        self._values = values = Values(model)
        self._nodes: dict[str, list[ir.Node]] = {}
        """The nodes that each port reports on, a row for each."""
        self._totals: dict[str, np.ndarray] = {}
        if nodes := self._watched(model.graph):
            model.graph.outputs.append(port := self._measure(model.graph, nodes))
            port.name, port.dtype, self._nodes[_LOSS] = _LOSS, ir.DataType.FLOAT, nodes
        for function in values.functions:
            nodes = self._watched(function.graph)
            report = self._measure(function.graph, nodes)
            add_layer_output(model, function, report, f"{_LOSS}.{{}}", ir.DataType.FLOAT)
            for index, call in layer_calls(model.graph).items():
                if call.op_type == function.name:
                    self._nodes[f"{_LOSS}.{index}"] = nodes

    def add(self, outputs: Mapping[str, np.ndarray]) -> None:
        """Count one run."""
        for port in self._nodes:
            self._totals[port] = self._totals.get(port, 0) + outputs[port].astype(np.float64)

    def fp32_nodes(self) -> set[str]:
        """Return the names of the nodes that overflow or lose too much, and of those that must feed them."""
        kept: set[ir.Node] = set()
        for port, totals in self._totals.items():
            for node, (size, of_result, of_operands) in zip(self._nodes[port], totals, strict=True):
                if not of_result + of_operands <= MAX_LOSS * size:
                    kept.add(node)
                # Whatever makes an operand that overflows is kept for its own result.
                if MAX_LOSS * size < of_operands < np.inf:
                    kept.update(self._makers(node))
        return set(map(node_name, kept))

    def _watched(self, graph: ir.Graph) -> list[ir.Node]:
        return [node for node in graph if self._is_computed(node.outputs[0]) and node.domain != LAYERS]

    def _is_computed(self, value: ir.Value) -> bool:
        node = value.producer()
        return node is not None and node.op_type != "Constant" and self._would_be_rounded(value)

    def _would_be_rounded(self, value: ir.Value | None) -> bool:
        return (
            value is not None and value in self._values.floats and not self._values.is_stored_as(value, _FP16)
        )

    def _makers(self, node: ir.Node) -> Iterator[ir.Node]:
        """Yield the nodes that compute the node's operands, and those that carry them to it."""
        for operand in filter(None, node.inputs):
            if self._is_computed(operand) and (maker := operand.producer()) and maker.domain != LAYERS:
                yield maker
                yield from self._makers(maker) if only_moves(maker) else ()

    def _measure(self, graph: ir.Graph, nodes: list[ir.Node]) -> ir.Value:
        """Return a row for each node: its result's size, and the errors of rounding that and its operands."""
        op, figures = GraphBuilder(f"{_LOSS}/"), []
        rounded = cache(partial(_rounded, op))
        for node in nodes:
            exact = node.outputs[0]
            counts = op.Greater(exact, _MASKED)
            weight = op.to_float(counts)
            figures += [
                _total(op, op.Where(counts, exact, 0.0)),
                _error(op, rounded(exact), exact, weight),
            ]
            if only_moves(node):
                figures.append(op.value([0.0]))
                continue
            operands = (rounded(x) if x and self._would_be_rounded(x) else x for x in node.inputs)
            copy = op.emit(
                node.op_type, *operands, domain=node.domain, outputs=len(node.outputs), **node.attributes
            )
            op.nodes[-1].doc_string = node.doc_string  # It tells the host how to run a gathered product.
            figures.append(_error(op, copy[0], exact, weight))
        table: ir.Value = op.Reshape(op.Concat(*figures, axis=0), [-1, 3])
        graph.extend(op.nodes)
        return table


def _rounded(op: GraphBuilder, x: ir.Value) -> Any:
    return op.Where(op.Greater(op.Abs(x), LARGEST), op.Mul(x, np.inf), round_to(op, x, _FP16))


def _error(op: GraphBuilder, actual: ir.Value, exact: ir.Value, weight: ir.Value) -> Any:
    """Sum the differences. An infinite one gives NaN at a weight of 0, and equal infinities give none."""
    return _total(op, op.Mul(op.Where(op.Equal(actual, exact), 0.0, op.Sub(actual, exact)), weight))


def _total(op: GraphBuilder, x: ir.Value) -> Any:
    return op.ReduceL1(op.Reshape(x, [-1]))
