"""Causal attention over a cache of fixed length, whole or one block of it after another."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.forms import ContextForms
from stages.lib.ir.scope import LayerScope, MainScope
from stages.lib.ir.states import KEYS, VALUES, State
from stages.lib.targets.shared.kernels import tokens
from stages.lib.targets.shared.kernels.arithmetic import exp
from stages.lib.targets.shared.kernels.cache import EMPTY, Block, FullCache, WindowCache, groups_of_places

_HIDDEN = -(2.0**15)
"""The score of a position that a token may not see. With -inf, a block that hides all would give NaN."""
_SUM_SCALE = 2.0**-6
"""A softmax's sum can reach the context's length. Scaled by this, it fits fp16 up to four million tokens."""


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
    hides: Callable[[Block], Value] | None = None,
    looks_ahead: bool = False,
    context: ContextForms | None = None,
    states: Sequence[State] = (KEYS, VALUES),
) -> Value:
    """Attend causally. `hides` says what else of a block a token must not see, as [batch, 1, seq, places].

    A target may give this layer a `context` other than the program's, and `states` of other names.
    """
    context = context or op.options.forms.context
    # Copies are made for the model's heads. A layer with other heads may have no use for them.
    copies = context.kv_copies if heads % (kv_heads * context.kv_copies) == 0 else 1
    groups = kv_heads * copies
    cache = WindowCache(op, context, window) if context.keeps_only(window) else FullCache(op, context)

    def by_head(x: Value, width: int, copies: int = 1) -> Value:
        x = op.Transpose(op.Reshape(x, [0, 0, -1, width]), perm=[0, 2, 1, 3])
        return op.Gather(x, np.arange(groups) // copies, axis=1) if copies > 1 else x

    keys = cache.add(states[0], by_head(key, key_width, copies), groups, key_width)
    values = cache.add(states[1], by_head(value, value_width, copies), groups, value_width)
    keys, values = functools.cache(keys), functools.cache(values)
    all_queries, per_group = by_head(op.Mul(query, scale), key_width), heads // groups

    def attend(own: range) -> Value:
        """Return what these query heads read, as [batch, heads, seq, width]."""
        own_groups = range(own.start // per_group, -(-own.stop // per_group))

        def part(x: Value, of: range, axis: int = 1) -> Value:
            return x if len(own) == heads else op.cut(x, axis, of.start, of.stop)

        # Heads that share keys are stacked as rows, so that the cache is not repeated.
        queries = op.Reshape(part(all_queries, own), [0, len(own_groups), -1, key_width])

        def score(block: Block) -> Value:
            scores = op.MatMul(queries, op.Transpose(part(keys(block), own_groups), perm=[0, 1, 3, 2]))
            scores = op.Reshape(scores, [0, len(own), -1, 0])
            if softcap:
                scores = op.Mul(op.Tanh(op.Div(scores, softcap)), softcap)
            if hides:
                scores = op.Where(hides(block), _HIDDEN, scores)
            return op.Where(op.shared(_is_hidden, block, window, looks_ahead), _HIDDEN, scores)

        def mix(block: Block, weights: Value) -> Value:
            # A weight of zero would not silence a NaN in memory that this sequence has yet to write.
            is_empty = op.shared(_is_empty, block, window if context.guesses else 0)
            written = op.Where(is_empty, 0.0, part(values(block), own_groups))
            mixed = op.MatMul(op.Reshape(weights, [0, len(own_groups), -1, 0]), written)
            return op.Reshape(mixed, [0, len(own), -1, 0])

        first, *others = cache.blocks
        if not others and sinks is None:
            return mix(first, op.Softmax(score(first), axis=-1))
        sink = None
        if sinks is not None:  # A sink is one more score, whose value is zero.
            sink = _Softmax(part(op.Reshape(sinks, [-1, 1, 1]), own, axis=0), op.value(_SUM_SCALE))
        so_far, weights, _ = _extend(op, sink, score(first))
        mixed = mix(first, weights)
        for block in others:
            so_far, weights, share = _extend(op, so_far, score(block))
            mixed = op.Add(op.Mul(mixed, share), mix(block, weights))
        return mixed

    read = [attend(own) for own in _head_blocks(heads, per_group, context.head_block or heads)]
    mixed = op.Concat(*read, axis=1) if read[1:] else read[0]
    return op.Reshape(op.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, heads * value_width])


def _head_blocks(heads: int, per_group: int, most: int) -> list[range]:
    """Cut the query heads into blocks. Each is whole groups of heads that share keys, or a part of one."""
    size = max(n for n in range(1, min(most, heads) + 1) if n % per_group == 0 or per_group % n == 0)
    return [range(start, min(start + size, heads)) for start in range(0, heads, size)]


def chunked_attention(op: LayerScope, *inputs: Any, window: int, **settings: Any) -> Value:
    def hides(block: Block) -> Value:
        return op.shared(_is_before_span, block, window)

    return attention(op, *inputs, window=window, hides=hides, **settings)


def lookahead_attention(op: LayerScope, *inputs: Any, **settings: Any) -> Value:
    return attention(op, *inputs, looks_ahead=True, **settings)


def sparse_attention(op: LayerScope, dropped: Value, *inputs: Any, group: int, **settings: Any) -> Value:
    def hides(block: Block) -> Value:
        return op.Unsqueeze(op.Gather(dropped, op.shared(groups_of_places, block, group), axis=2), [1])

    return attention(op, *inputs, hides=hides, **settings)


class _Softmax(NamedTuple):
    """A softmax over the blocks so far. Both tensors broadcast to [batch, heads, seq, 1]."""

    largest: Value
    total: Value
    """The sum of exp(score - largest), times `_SUM_SCALE`."""


def _extend(op: GraphBuilder, before: _Softmax | None, scores: Value) -> tuple[_Softmax, Value, Value | None]:
    """Add a block to a softmax. Return that, the block's weights, and the share left to earlier blocks.

    Weights are normalised at each block, so that what they mix never grows beyond the values themselves.
    """
    largest = op.ReduceMax(scores, axes=[3])
    if before:
        largest = op.at_least(largest, before.largest)
    powers = exp(op, op.Sub(scores, largest))
    total = op.Mul(op.Unsqueeze(op.Einsum(powers, equation="bhqk->bhq"), [3]), _SUM_SCALE)
    share = None
    if before:
        earlier = op.Mul(before.total, exp(op, op.Sub(before.largest, largest)))
        total = op.Add(total, earlier)
        share = op.Div(earlier, total)
    return _Softmax(largest, total), op.Mul(powers, op.Div(_SUM_SCALE, total)), share


def _is_empty(main: MainScope, block: Block, window: int) -> Value:
    """Return whether a place of the block holds no token of the row, as [batch, 1, places, 1].

    Given a window, the places behind it count as empty too, since a dropped guess may lie there.
    """
    held = _within(main, block.held(main), main.once(tokens.first_position), window)
    return main.Unsqueeze(main.Equal(held, EMPTY), [1, 3])


def _within(main: MainScope, held: Value, own: Value, window: int) -> Value:
    """Return the held positions, with `EMPTY` for those behind the window of the position `own`."""
    return main.Where(main.Greater(held, main.Sub(own, window)), held, EMPTY) if window else held


def _is_before_span(main: MainScope, block: Block, window: int) -> Value:
    """Return whether a place of the block lies before a token's own span, as [batch, 1, seq, places]."""
    return main.Less(main.Unsqueeze(block.held(main), [1, 2]), main.once(tokens.span_starts, window))


def _is_hidden(main: MainScope, block: Block, window: int, looks_ahead: bool) -> Value:
    return is_hidden(main, block.held(main), window, looks_ahead)


def is_hidden(main: MainScope, held: Value, window: int, looks_ahead: bool) -> Value:
    """Return whether a token must not see each of `held` [batch, places], as [batch, 1, seq, places]."""
    own = main.Unsqueeze(main.once(tokens.positions), [1, 3])
    last = main.Add(own, main.Unsqueeze(main.once(tokens.lookahead), [1, 3])) if looks_ahead else own
    return main.Greater(_within(main, main.Unsqueeze(held, [1, 2]), own, window), last)
