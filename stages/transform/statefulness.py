"""What a graph must satisfy to be right when its input comes a chunk at a time."""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from stages.transform.trace_graph import UntraceableError

_STATEFUL = ("Attention", "CausalConv", "DeltaRule")


def check_state(spine: ir.Graph, kinds: Sequence[ir.Graph]) -> None:
    """State is kept by layer and kernel, and a token's place is known only from `position_ids`."""
    in_spine, *in_kinds = counts = [Counter(node.op_type for node in graph) for graph in (spine, *kinds)]
    calls = Counter(node.attributes["index"].as_int() for node in spine if node.op_type == "Layer")
    if any(count["Range"] for count in counts):
        raise UntraceableError("it counts positions itself, and ignores position_ids")
    if any(in_spine[kernel] for kernel in _STATEFUL) or any(times > 1 for times in calls.values()):
        raise UntraceableError("its layers are not one stack that is run once")
    if any(count[kernel] > 1 for count in in_kinds for kernel in _STATEFUL):
        raise UntraceableError("one of its layers attends more than once")
    if not any(count["Attention"] for count in in_kinds):
        raise UntraceableError("none of its layers has softmax attention. With model.layers, keep more")
