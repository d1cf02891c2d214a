"""Lowers the recurrent layers in float32. The delta rule keeps its state as [heads, value, key]."""

from onnx_ir import Value

from stages.lib.ir.scope import LayerScope
from stages.lib.ir.states import RECURRENT
from stages.lib.targets.shared.contrib import CONTRIB
from stages.lib.targets.shared.kernels import tokens
from stages.lib.targets.shared.kernels.linear_attention import for_value_heads
from stages.lib.targets.shared.kernels.state import recall


def delta_rule(
    op: LayerScope,
    qkv: Value,
    log_decay: Value,
    strength: Value,
    *,
    key_heads: int,
    value_heads: int,
    key_width: int,
    value_width: int,
) -> Value:
    state, keep = recall(op, RECURRENT, value_heads, value_width, key_width)
    gates = [op.Where(op.shared(tokens.is_real), gate, 0.0) for gate in (log_decay, strength)]
    result, state = op.GatedDeltaNet(
        qkv, None, None, None, *gates, state, domain=CONTRIB, outputs=2, qk_l2_norm=1
    )
    keep(state)
    return result


def linear_attention(
    op: LayerScope,
    query: Value,
    key: Value,
    value: Value,
    log_decay: Value,
    *,
    key_heads: int,
    value_heads: int,
    key_width: int,
    value_width: int,
) -> Value:
    def repeated(x: Value) -> Value:
        by_head = for_value_heads(op, op.Reshape(x, [0, 0, -1, key_width]), key_heads, value_heads)
        return op.Reshape(by_head, [0, 0, -1])

    state, keep = recall(op, RECURRENT, value_heads, key_width, value_width)
    value, log_decay = (op.Where(op.shared(tokens.is_real), x, 0.0) for x in (value, log_decay))
    result, state = op.LinearAttention(
        *(repeated(query), repeated(key), value, state, log_decay),
        domain=CONTRIB,
        outputs=2,
        q_num_heads=value_heads,
        kv_num_heads=value_heads,
        scale=1.0,
        update_rule="gated",
    )
    keep(state)
    return result
