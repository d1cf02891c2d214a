"""Writes our operators into a graph, and makes that graph ready to load.

    Linear(x, *matrix, norm, residual,      residual + scale * (matrix @ rms_norm(x)). If `gated`, the first
           *adapters)                       half of the product's rows gates the second. See adapters.py.
    Experts(x, chosen, routing weights, *gate_up, *down)
    Norm(x, weight, gate)                   rms_norm(x) * silu(gate)
    Attention(query, key, value, sinks, cos, sin, spans, page table, *keys, *values, lookahead)
    Convolution(x, weight, spans, *states, *pending)
    Recurrence(query, key, value, log decay, strength, spans, *states, *pending)
    PickAdapters(ids, tokens)               The adapters of these tokens, or none if the run has none.
    Cos(x), Sin(x), Log(x), Softplus(x)

A matrix is four inputs: values, scales, zero points and bias. Its input is rounded to `terms` bytes. A state
is two: a pool, which the operator updates in place, and the layer's offset in each of its entries. A query,
key or value lies at an offset in its tensor's rows. Attention rotates the first `turned` columns of a head.
"""

from typing import Any

from onnx import ModelProto, inliner
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.targets.cpu.library import OPERATOR_SET
from stages.lib.targets.cpu.own.last_layer import pick_tokens_early
from stages.lib.targets.cpu.own.plans import join_into_plans


def emit(op: GraphBuilder, op_type: str, *inputs: Any, **attributes: Any) -> Value:
    """Add one of our operators. Each has one more input before the others, which `flattened` fills in."""
    return op.emit(op_type, None, *inputs, domain=OPERATOR_SET, **attributes)


def flattened(graph: bytes) -> bytes:
    """Inline the layers, tell each operator which weights to fetch while it waits, and join them into plans.

    ONNX Runtime cannot infer types through a function that calls custom operators.
    """
    model = inliner.inline_local_functions(ModelProto.FromString(graph))
    pick_tokens_early(model.graph)
    weights, upcoming = {tensor.name for tensor in model.graph.initializer}, ""
    for node in reversed(model.graph.node):
        if node.domain == OPERATOR_SET:
            node.input[0] = upcoming
            if node.op_type in ("Linear", "Experts"):
                upcoming = node.input[2] if node.op_type == "Linear" and node.input[2] in weights else ""
    join_into_plans(model.graph)
    data: bytes = model.SerializeToString(deterministic=True)
    return data
