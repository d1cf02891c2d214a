"""Checks that a graph with state is right when its input comes in chunks, and that others keep none."""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir
import torch

from stages.lib.tracing.trace_graph import UntraceableError

_STATEFUL = (
    ("Attention", "ChunkedAttention", "LookaheadAttention", "SparseAttention"),
    ("CausalConv",),
    ("DeltaRule", "LinearAttention"),
    ("IndexKeys",),
    ("NGramRows",),
)
"""The kernel ops of one group keep the same state, so a layer can have only one of them."""


def check_positions(model: torch.nn.Module) -> None:
    """Refuse a model in which a token's position is not its place in the cache."""
    if any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()):
        raise UntraceableError("it counts positions from its padding token's id, not from 0")


def check_stateless(main: ir.Graph, kinds: Sequence[ir.Graph]) -> None:
    """Refuse a graph that was declared to have no state, if any of its kernel ops keeps some."""
    count = Counter(node.op_type for graph in (main, *kinds) for node in graph)
    if any(_uses(count)) or count["LookBack"]:
        raise UntraceableError("its layers remember earlier tokens, and this use keeps no state")


def check_state(main: ir.Graph, kinds: Sequence[ir.Graph]) -> None:
    """Refuse a graph unless state can be kept by layer and op, and positions come from `position_ids`."""
    in_main, *in_kinds = counts = [Counter(node.op_type for node in graph) for graph in (main, *kinds)]
    calls = Counter(node.attributes["index"].as_int() for node in main if node.op_type == "Layer")
    if any(count["Range"] for count in counts):
        raise UntraceableError("it counts positions itself, and ignores position_ids")
    if any(_uses(in_main)) or in_main["LookBack"] or any(times > 1 for times in calls.values()):
        raise UntraceableError("its layers are not one stack that is run once")
    if any(uses > 1 for count in in_kinds for uses in _uses(count)):
        raise UntraceableError("one of its layers attends more than once")
    if not any(any(_uses(count)) for count in in_kinds):
        raise UntraceableError("none of its layers remembers earlier tokens. With model.layers, keep more")


def _uses(count: Counter[str]) -> list[int]:
    """Return how often a graph with these kernel ops uses each state."""
    return [sum(count[kernel] for kernel in group) for group in _STATEFUL]
