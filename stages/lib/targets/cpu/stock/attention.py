"""Lowers attention so that it updates its cache in place, at a cost that follows the tokens so far."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.scope import LayerScope, MainScope, Scope
from stages.lib.ir.states import KEYS, VALUES
from stages.lib.targets.shared.contrib import CONTRIB
from stages.lib.targets.shared.kernels import tokens
from stages.lib.targets.shared.kernels.attention import is_hidden

_WIDTH_MULTIPLE = 8
_HIDDEN = -1e30


def attention(
    op: LayerScope,
    query: Value,
    key: Value,
    value: Value,
    sinks: Any = None,
    *,
    heads: int,
    kv_heads: int,
    key_width: int,
    value_width: int,
    scale: float,
    softcap: float,
    window: int,
    bias: Value | None = None,
) -> Value:
    width = common_width(key_width, value_width)
    chunk = [
        resize(op, x, own, width) for x, own in ((query, key_width), (key, key_width), (value, value_width))
    ]
    caches = [op.state(state, kv_heads, "ctx_len", width) for state in (KEYS, VALUES)]
    lengths = op.shared(_last_positions), op.shared(_longest)
    result, keys, values = op.GroupQueryAttention(
        *(*chunk, *caches, *lengths, *[None] * 3, bias, sinks, *[None] * 4, op.shared(_real_counts)),
        domain=CONTRIB,
        outputs=3,
        num_heads=heads,
        kv_num_heads=kv_heads,
        scale=scale,
        softcap=softcap,
        local_window_size=window or -1,
    )
    op.retain(KEYS, keys)
    op.retain(VALUES, values)
    # The operator leaves padding's results unwritten, and a NaN there would get into a recurrent state.
    result = op.Where(op.shared(tokens.is_real), result, 0.0)
    return resize(op, result, width, value_width)


def chunked_attention(op: LayerScope, *inputs: Any, window: int, **settings: Any) -> Value:
    return attention(op, *inputs, window=window, bias=op.shared(_before_span_bias, window), **settings)


def lookahead_attention(op: LayerScope, query: Value, key: Value, value: Value, **settings: Any) -> Value:
    """Attend causally, and replace the results of the tokens that look ahead. Without any, that costs little.

    The operator cannot both look ahead and take rows of unequal length.
    """
    causal = attention(op, query, key, value, **settings)
    heads, softcap = settings["heads"], settings["softcap"]
    keys, values = (
        op.to_float(op.Slice(op.retained[state.name], [0, 0], op.shared(_read_ends, width), [2, 3]))
        for state, width in ((KEYS, settings["key_width"]), (VALUES, settings["value_width"]))
    )
    by_head = op.Transpose(op.Reshape(op.Mul(query, settings["scale"]), [0, 0, heads, -1]), perm=[0, 2, 1, 3])
    grouped = op.Reshape(by_head, [0, settings["kv_heads"], -1, 0])
    scores = op.Reshape(op.MatMul(grouped, op.Transpose(keys, perm=[0, 1, 3, 2])), [0, heads, -1, 0])
    if softcap:
        scores = op.Mul(op.Tanh(op.Div(scores, softcap)), softcap)
    weights = op.Softmax(op.Where(op.shared(_is_hidden, settings["window"]), _HIDDEN, scores), axis=-1)
    written = op.Where(op.shared(_is_unwritten), 0.0, values)
    mixed = op.Reshape(
        op.MatMul(op.Reshape(weights, [0, settings["kv_heads"], -1, 0]), written), [0, heads, -1, 0]
    )
    ahead = op.Reshape(op.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
    return op.Where(op.Unsqueeze(op.Greater(op.shared(tokens.lookahead), 0), [2]), ahead, causal)


def sparse_attention(op: LayerScope, dropped: Value, *inputs: Any, group: int, **settings: Any) -> Value:
    hidden = op.Gather(dropped, op.Div(op.count(op.shared(reach)), group), axis=2)
    return attention(op, *inputs, bias=op.Unsqueeze(op.Where(hidden, _HIDDEN, 0.0), [1]), **settings)


def reach(main: MainScope) -> Value:
    """Return the length of the longest row once the chunk is added, as a tensor of shape [1]."""
    return main.Unsqueeze(main.to_int(main.once(_longest)), [0])


def common_width(key_width: int, value_width: int) -> int:
    """Return the one width that the operators want for keys and values. Added zeros change no product."""
    width = max(key_width, value_width)
    return width + -width % _WIDTH_MULTIPLE


def resize(op: Scope, x: Value, width: int, wanted: int) -> Value:
    if width == wanted:
        return x
    return op.Reshape(op.Pad(op.Reshape(x, [0, 0, -1, width]), [0] * 7 + [wanted - width]), [0, 0, -1])


def _read_length(main: MainScope) -> Value:
    """Return how much of the cache the tokens that look ahead read, as [1]. Without any, it is one place."""
    looks_ahead = main.Greater(main.ReduceMax(main.once(tokens.lookahead), keepdims=0), 0)
    return main.Where(looks_ahead, main.once(reach), 1)


def _read_ends(main: MainScope, width: int) -> Value:
    return main.Concat(main.once(_read_length), [width], axis=0)


def _read_places(main: MainScope) -> Value:
    return main.Unsqueeze(main.count(main.once(_read_length)), [0])


def _is_hidden(main: MainScope, window: int) -> Value:
    return is_hidden(main, main.once(_read_places), window, looks_ahead=True)


def _is_unwritten(main: MainScope) -> Value:
    return main.Unsqueeze(main.Greater(main.once(_read_places), main.once(tokens.last_position)), [1, 3])


def _before_span_bias(main: MainScope, window: int) -> Value:
    is_before = main.Less(main.count(main.once(reach)), main.once(tokens.span_starts, window))
    return main.Where(is_before, _HIDDEN, 0.0)


def _flat_int32(main: MainScope, x: Value) -> Value:
    return main.Cast(main.Reshape(x, [-1]), to=ir.DataType.INT32)


def _last_positions(main: MainScope) -> Value:
    return _flat_int32(main, main.Max(main.once(tokens.last_position), 0))


def _real_counts(main: MainScope) -> Value:
    return _flat_int32(main, main.once(tokens.real_count))


def _longest(main: MainScope) -> Value:
    return main.Add(main.ReduceMax(main.once(_last_positions), keepdims=0), np.int32(1))
