"""Lowers the recurrent layers in float32. The delta rule keeps its state as [heads, value, key]."""

from onnx_ir import Value

from stages.lib.ir.scope import LayerScope
from stages.lib.targets.shared.contrib import CONTRIB
from stages.lib.targets.shared.kernels.delta_rule import delta_inputs
from stages.lib.targets.shared.kernels.linear_attention import for_value_heads, linear_inputs
from stages.lib.targets.shared.kernels.state import through_state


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
    def advance(state: Value, is_real: Value, qkv: Value, *gates: Value) -> tuple[Value, Value]:
        real = (op.Where(is_real, gate, 0.0) for gate in gates)
        return op.GatedDeltaNet(qkv, None, None, None, *real, state, domain=CONTRIB, outputs=2, qk_l2_norm=1)

    inputs = delta_inputs(qkv, log_decay, strength, key_heads * key_width, value_heads, value_width)
    return through_state(op, (value_heads, value_width, key_width), inputs, advance)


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

    def advance(state: Value, is_real: Value, query: Value, key: Value, *rest: Value) -> tuple[Value, Value]:
        value, log_decay = (op.Where(is_real, x, 0.0) for x in rest)
        return op.LinearAttention(
            *(repeated(query), repeated(key), value, state, log_decay),
            domain=CONTRIB,
            outputs=2,
            q_num_heads=value_heads,
            kv_num_heads=value_heads,
            scale=1.0,
            update_rule="gated",
        )

    inputs = linear_inputs(query, key, value, log_decay, key_heads * key_width, value_heads, value_width)
    return through_state(op, (value_heads, key_width, value_width), inputs, advance)
