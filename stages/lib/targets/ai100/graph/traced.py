"""Rewrites what a model's own code leaves in a graph, where that is not known to compile or to be safe."""

import itertools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder, attributes, constant
from stages.lib.ir.patterns import prune, replace
from stages.lib.ir.scope import Scope
from stages.lib.ir.weight_spec import KERNELS
from stages.lib.targets.shared.kernels.arithmetic import SAFE_POWERS


def separate_products(graph: ir.Graph) -> None:
    """Replace a linear layer whose result is split, as gate and up are, with a product for each part."""
    for node in list(graph):
        product: Any = node.inputs[0].producer() if node.op_type == "Split" and node.inputs[0] else None
        if product is None or product.op_type != "Linear" or not _is_only_cut_into_columns(product, node):
            continue
        op, sizes = GraphBuilder(f"{node.name}/"), constant(node.inputs[1])
        assert sizes is not None
        for part, (start, stop) in zip(node.outputs, _spans(sizes.tolist()), strict=True):
            replace(part, op.LinearPart(*product.inputs, domain=KERNELS, start=start, stop=stop))
        graph.insert_before(node, op.nodes)
    prune(graph)


def _is_only_cut_into_columns(product: ir.Node, split: ir.Node) -> bool:
    result = product.outputs[0]
    last = (-1, len(result.shape) - 1) if result.shape else (-1,)
    has_one_reader = len(result.uses()) == 1 and not result.is_graph_output()
    return has_one_reader and attributes(split)["axis"] in last and constant(split.inputs[1]) is not None


def _spans(sizes: list[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))


def _split(op: Scope, x: Value, sizes: Value, *, axis: int, outputs: int) -> tuple[Value, ...]:
    if (known := constant(sizes)) is not None:
        return tuple(op.cut(x, axis, *span) for span in _spans(known.tolist()))
    bounds = op.CumSum(op.Concat([0], sizes, axis=0), 0)
    ends = [op.Gather(bounds, [index]) for index in range(outputs + 1)]
    return tuple(op.Slice(x, start, stop, [axis]) for start, stop in itertools.pairwise(ends))


REWRITES: dict[str, Callable[..., Any]] = {
    **SAFE_POWERS,
    "Max": lambda op, x, y, outputs: op.at_least(x, y),
    "Min": lambda op, x, y, outputs: op.at_most(x, y),
    "Split": _split,
}
