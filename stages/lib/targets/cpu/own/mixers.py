"""Lowers the ops that mix a sequence's tokens, and so keep state."""

from typing import Any

from onnx_ir import Value

from stages.lib.ir.scope import LayerScope
from stages.lib.ir.states import CONVOLUTION, RECURRENT
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.targets.cpu.own.operators import emit
from stages.lib.targets.cpu.own.states import PaddedRows
from stages.lib.targets.cpu.stock.attention import common_width, resize
from stages.lib.targets.shared.kernels import tokens
from stages.lib.targets.shared.kernels.convolution import causal_conv

_MOST_TAPS = 8
_CACHE_INPUTS = 6


def attention(
    layout: PaddedRows,
    op: LayerScope,
    query: Value,
    key: Value,
    value: Value,
    sinks: Any = None,
    cos: Value | None = None,
    sin: Value | None = None,
    *,
    key_width: int,
    value_width: int,
    looks_ahead: bool = False,
    **settings: Any,
) -> Value:
    width = common_width(key_width, value_width)
    given = (query, key_width), (key, key_width), (value, value_width)
    chunk = [resize(op, x, own, width) for x, own in given]
    cache = layout.cache(op, settings["kv_heads"], width, settings["window"])
    if looks_ahead:
        cache = [*cache, *[None] * (_CACHE_INPUTS - len(cache)), op.shared(tokens.lookahead)]
    result = emit(op, "Attention", *chunk, sinks, cos, sin, *cache, key_width=width, **settings)
    return resize(op, result, width, value_width)


def convolution(
    layout: PaddedRows, op: LayerScope, x: Value, weight: WeightSpec, *, groups: int, silu: int = 1
) -> Value:
    channels, _, taps = weight.shape
    if taps > _MOST_TAPS:
        return causal_conv(op, x, weight, groups=groups, silu=silu)
    state = layout.recurrent(op, CONVOLUTION, (groups, channels // groups, taps), channels)
    return emit(op, "Convolution", x, weight, *state, silu=silu)


def delta_rule(
    layout: PaddedRows, op: LayerScope, qkv: Value, log_decay: Value, strength: Value, **sizes: int
) -> Value:
    keys = sizes["key_heads"] * sizes["key_width"]
    inputs = qkv, qkv, qkv, log_decay, strength
    return _recurrence(layout, op, *inputs, key_offset=keys, value_offset=2 * keys, **sizes)


def linear_attention(layout: PaddedRows, op: LayerScope, *inputs: Value, **sizes: int) -> Value:
    return _recurrence(layout, op, *inputs, None, **sizes)


def _recurrence(
    layout: PaddedRows,
    op: LayerScope,
    *inputs: Value | None,
    key_heads: int,
    value_heads: int,
    **settings: int,
) -> Value:
    widths = settings["key_width"], settings["value_width"]
    # The declared shape is the stock operator's, which for the delta rule has the values first.
    shape = value_heads, *(widths if inputs[-1] is None else widths[::-1])
    state = layout.recurrent(op, RECURRENT, shape, value_heads * (2 + sum(widths)))
    return emit(op, "Recurrence", *inputs, *state, heads=value_heads, kv_heads=key_heads, **settings)
