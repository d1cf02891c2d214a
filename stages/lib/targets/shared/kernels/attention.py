"""Causal attention over a cache of fixed length, in which each token is stored at its position."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.scope import LayerScope, MainScope
from stages.lib.ir.states import KEYS, VALUES, State
from stages.lib.targets.shared.kernels import tokens

Remember = Callable[[LayerScope, Value, Value], tuple[Value, Value]]
"""Writes a chunk [batch, heads, seq, width] into a cache, and returns the cache and the chunk's slots."""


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
    remember: Remember | None = None,
) -> Value:
    def by_head(x: Value, width: int) -> Value:
        return op.Transpose(op.Reshape(x, [0, 0, -1, width]), perm=[0, 2, 1, 3])

    def cached(state: State, x: Value, width: int) -> Value:
        cache, own = (remember or _remember)(
            op, op.state(state, kv_heads, "ctx_len", width), by_head(x, width)
        )
        op.retain(state, cache)
        return own

    keys, values = cached(KEYS, key, key_width), cached(VALUES, value, value_width)
    # A weight of zero would not silence a NaN in memory that this sequence has yet to write.
    values = op.Where(op.shared(_is_unwritten), 0.0, values)
    # Heads that share keys are stacked as rows, so that the cache is not repeated.
    queries = op.Reshape(by_head(op.Mul(query, scale), key_width), [0, kv_heads, -1, key_width])
    scores = op.Reshape(op.MatMul(queries, op.Transpose(keys, perm=[0, 1, 3, 2])), [0, heads, -1, 0])
    if softcap:
        scores = op.Mul(op.Tanh(op.Div(scores, softcap)), softcap)
    scores = op.Where(op.shared(_is_hidden, window), -np.inf, scores)
    weights = op.Softmax(scores, axis=-1) if sinks is None else _softmax_with_sinks(op, scores, sinks)
    mixed = op.Reshape(op.MatMul(op.Reshape(weights, [0, kv_heads, -1, 0]), values), [0, heads, -1, 0])
    return op.Reshape(op.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, heads * value_width])


def _softmax_with_sinks(op: GraphBuilder, scores: Value, sinks: Any) -> Value:
    shape = op.Concat(op.cut(op.Shape(scores), 0, 0, 3), [1], axis=0)
    column = op.Expand(op.Reshape(sinks, [-1, 1, 1]), shape)
    return op.cut(op.Softmax(op.Concat(scores, column, axis=3), axis=-1), 3, 0, -1)


def _remember(op: LayerScope, cache: Value, chunk: Value) -> tuple[Value, Value]:
    slots = op.shared(tokens.slots) if op.options.slots else None
    cache = scatter(op, cache, slots, op.shared(write_positions), chunk)
    return cache, cache if slots is None else op.GatherND(cache, slots)


def scatter(op: GraphBuilder, cache: Value, slots: Value | None, positions: Value, chunk: Value) -> Value:
    """Write row b of `chunk` into row `slots[b]` of the cache, or row b, at `positions[b]` on axis 2."""
    rows = op.count(op.dim(chunk, 0)) if slots is None else slots
    coordinates = (
        op.Reshape(rows, [-1, 1, 1, 1]),
        op.Reshape(op.count(op.dim(chunk, 1)), [1, -1, 1, 1]),
        op.Unsqueeze(positions, [1, 3]),
    )
    shape = op.Concat(op.cut(op.Shape(chunk), 0, 0, 3), [1], axis=0)
    indices = op.Concat(*(op.Expand(coordinate, shape) for coordinate in coordinates), axis=3)
    return op.ScatterND(cache, op.Reshape(indices, [-1, 3]), op.Flatten(chunk, axis=3))


def write_positions(main: MainScope) -> Value:
    """Return where each token is written, as [batch, seq]. Padding takes the last position; no token does."""
    positions = main.once(tokens.positions)
    return main.Where(main.Less(positions, 0), main.Sub(main.once(MainScope.context_length), 1), positions)


def all_positions(main: MainScope) -> Value:
    """Return every position of the context, in order."""
    return main.count(main.once(MainScope.context_length))


def _is_unwritten(main: MainScope) -> Value:
    """Return whether a position lies past the row's last token, as [batch, 1, context, 1]."""
    return main.Unsqueeze(main.Greater(main.once(all_positions), main.once(tokens.last_position)), [1, 3])


def _is_hidden(main: MainScope, window: int) -> Value:
    """Return whether a token must not attend to a position, as [batch, 1, seq, context].

    Padding attends to position 0, since a softmax over nothing is NaN.
    """
    age = main.Sub(main.Unsqueeze(main.Max(main.once(tokens.positions), 0), [1, 3]), main.once(all_positions))
    ahead = main.Less(age, 0)
    return main.Or(ahead, main.GreaterOrEqual(age, window)) if window else ahead
