"""Joins linear layers that read the same tensor, such as Q and K, or gate and up.

Only layers of one role are joined. The value projection has a role of its own, since `int4` keeps it at 8
bits.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace as with_fields
from typing import Any

import onnx_ir as ir

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.patterns import prune, replace
from stages.lib.ir.weight_spec import KERNELS
from stages.lib.tracing.trace_graph import weight_node, weight_spec_of


def join_linears(graph: ir.Graph) -> None:
    """Replace the linear layers of one role that share an input with one layer and a Split."""
    groups: dict[Any, list[Any]] = defaultdict(list)
    for node in graph:
        if node.op_type == "Linear" and (matrix := weight_spec_of(node.inputs[1])) and not matrix.transposed:
            groups[node.inputs[0], matrix.role, len(node.inputs)].append(node)
    for nodes in groups.values():
        if len(nodes) == 1:
            continue
        op = GraphBuilder(f"{nodes[0].name}/")
        weights = [_join(op, column) for column in zip(*(node.inputs[1:] for node in nodes), strict=True)]
        widths = [node.inputs[1].shape[0] for node in nodes]
        joined = op.Linear(nodes[0].inputs[0], *weights, domain=KERNELS)
        parts = op.Split(joined, widths, axis=-1, outputs=len(nodes))
        graph.insert_before(nodes[0], op.nodes)
        for node, part in zip(nodes, parts, strict=True):
            replace(node.outputs[0], part)
    prune(graph)


def _join(op: GraphBuilder, weights: Sequence[ir.Value]) -> ir.Value:
    specs = [spec for weight in weights if (spec := weight_spec_of(weight))]
    parameters = tuple(name for spec in specs for name in spec.parameters)
    shape = (sum(spec.shape[0] for spec in specs), *specs[0].shape[1:])
    return weight_node(op, with_fields(specs[0], parameters=parameters, shape=shape))
