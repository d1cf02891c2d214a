"""Lowers the recurrent layers, and the convolution in front of them."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from stages.lib.ir.scope import LayerScope
from stages.lib.ir.states import CONVOLUTION
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.targets.shared.contrib import CONTRIB
from stages.lib.targets.shared.kernels import convolution, tokens
from stages.lib.targets.shared.kernels.delta_rule import delta_inputs
from stages.lib.targets.shared.kernels.linear_attention import linear_inputs
from stages.lib.targets.shared.kernels.state import through_state

_EPSILON = 1e-6


def causal_conv(op: LayerScope, x: Value, weight: WeightSpec, *, groups: int, silu: int = 1) -> Value:
    if op.options.forms.context.guesses:
        return convolution.causal_conv(op, x, weight, groups=groups, silu=silu)
    channels, _, taps = weight.shape
    afresh = op.Reshape(op.shared(tokens.starts_afresh), [-1, 1, 1])
    before = op.Where(afresh, 0.0, op.state(CONVOLUTION, channels, taps - 1))
    x = op.Transpose(x, perm=[0, 2, 1])
    mixed, after = op.CausalConvWithState(
        x, weight, None, before, domain=CONTRIB, outputs=2, activation="silu" if silu else "none"
    )
    if op.options.forms.rows != 1:  # The operator's own state would take in the padding.
        newest = op.shared(convolution.newest_columns, channels, taps - 1)
        after = op.GatherElements(op.Concat(before, x, axis=2), newest, axis=2)
    op.retain(CONVOLUTION, after)
    return op.Transpose(mixed, perm=[0, 2, 1])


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
    def unit(x: Value) -> Value:
        """Scale each head to a length of 1, which is an RMS norm with a constant weight."""
        weight = np.full(key_width, key_width**-0.5)
        by_head = op.Reshape(x, [0, 0, key_heads, key_width])
        return op.Reshape(op.RMSNormalization(by_head, weight, epsilon=_EPSILON / key_width), [0, 0, -1])

    def advance(state: Value, is_real: Value, qkv: Value, *gates: Value) -> tuple[Value, Value]:
        widths = [key_heads * key_width] * 2 + [value_heads * value_width]
        query, key, value = op.Split(qkv, widths, axis=2, outputs=3)
        return op.LinearAttention(
            *(unit(query), unit(key), value, state, *_unless_padding(op, is_real, gates)),
            domain=CONTRIB,
            outputs=2,
            q_num_heads=key_heads,
            kv_num_heads=value_heads,
            update_rule="gated_delta",
            scale=key_width**-0.5,
        )

    inputs = delta_inputs(qkv, log_decay, strength, key_heads * key_width, value_heads, value_width)
    result = through_state(op, (value_heads, key_width, value_width), inputs, advance)
    return op.Reshape(result, [0, 0, value_heads, value_width])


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
    def advance(state: Value, is_real: Value, query: Value, key: Value, *rest: Value) -> tuple[Value, Value]:
        value, log_decay = _unless_padding(op, is_real, rest)
        return op.LinearAttention(
            *(query, key, value, state, log_decay),
            domain=CONTRIB,
            outputs=2,
            q_num_heads=key_heads,
            kv_num_heads=value_heads,
            update_rule="gated",
            scale=1.0,
        )

    inputs = linear_inputs(query, key, value, log_decay, key_heads * key_width, value_heads, value_width)
    return through_state(op, (value_heads, key_width, value_width), inputs, advance)


def _unless_padding(op: LayerScope, is_real: Value, inputs: Sequence[Value]) -> list[Value]:
    """Give padding zeros, with which it leaves the state alone. A single row is never padded."""
    return [x if op.options.forms.rows == 1 else op.Where(is_real, x, 0.0) for x in inputs]
