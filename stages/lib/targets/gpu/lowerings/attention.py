"""Lowers attention to the provider's fused operator where that is right, and elsewhere to plain products."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.builder import END, GraphBuilder
from stages.lib.ir.interface import LOOKAHEAD
from stages.lib.ir.scope import LayerScope, Lowering, MainScope, Scope
from stages.lib.ir.state_access import StateAccess
from stages.lib.ir.states import KEYS, VALUES, State
from stages.lib.targets.gpu import options
from stages.lib.targets.gpu.options import FUSED_QUERIES, REACH
from stages.lib.targets.shared.contrib import CONTRIB
from stages.lib.targets.shared.kernels import attention as portable
from stages.lib.targets.shared.kernels import tokens

_WIDTH_MULTIPLE = 8


class CacheAccess(StateAccess):
    """Converts between float32 and the type in which keys and values are stored."""

    def write(
        self, op: GraphBuilder, state: Value, slots: Value | None, places: Value, chunk: Value
    ) -> Value:
        return super().write(op, state, slots, places, _as_stored(op, chunk))

    def read(self, op: GraphBuilder, state: Value, slots: Value | None, places: Value) -> Value:
        return op.to_float(super().read(op, state, slots, places))


def in_blocks(lowering: Lowering) -> Lowering:
    """Make a portable lowering of attention score only as many places at once as one binding holds."""

    def lower(op: LayerScope, *inputs: Any, **settings: Any) -> Any:
        forms = op.options.forms
        queries = max(forms.longest_chunk or 1, (forms.rows or 1) * forms.context.longest_step)
        block = _most_in_binding(settings["heads"] * queries) if forms.context.ctx_len else None
        return lowering(op, *inputs, context=replace(forms.context, attention_block=block), **settings)

    return lower


def attention(
    op: LayerScope, query: Value, key: Value, value: Value, sinks: Any = None, **settings: Any
) -> Value:
    """Attend with all heads. A cache of which no binding would hold one slot is split by its heads."""
    context, kv_heads, window = op.options.forms.context, settings["kv_heads"], settings["window"]
    places = window + context.spare_places if context.keeps_only(window) else context.ctx_len
    most = _most_in_binding((places + FUSED_QUERIES) * max(settings["key_width"], settings["value_width"]))
    count = next(n for n in range(1, kv_heads + 1) if not kv_heads % n and kv_heads // n <= most)
    if count == 1:
        return _attend(op, query, key, value, sinks, (KEYS, VALUES), **settings)
    settings |= {"heads": settings["heads"] // count, "kv_heads": kv_heads // count}
    parts = [
        [None] * count if x is None else op.Split(x, axis=-1, num_outputs=count, outputs=count)
        for x in (query, key, value, sinks)
    ]
    states = [[replace(each, name=f"{each.name}_part{n}") for each in (KEYS, VALUES)] for n in range(count)]
    return op.Concat(*(_attend(op, *own, **settings) for own in zip(*parts, states, strict=True)), axis=2)


def patch_attention(op: Scope, query: Value, key: Value, value: Value, *, heads: int, scale: float) -> Value:
    """Take one head at a time, so that the scores fit a buffer. An image is too long for the fused form."""

    def attend(head: int) -> Value:
        queries, keys, values = (op.Gather(x, head, axis=1) for x in (query, key, value))
        return op.MatMul(op.Softmax(op.Gemm(queries, keys, alpha=scale, transB=1), axis=-1), values)

    return op.Concat(*map(attend, range(heads)), axis=1)


def _attend(
    op: LayerScope,
    query: Value,
    key: Value,
    value: Value,
    sinks: Any,
    states: Sequence[State],
    **settings: Any,
) -> Value:
    """Give a chunk's first tokens to the fused operator, and any others to products.

    That operator would ignore a soft cap and a look ahead, and in a captured step a window. Those take the
    portable lowering.
    """
    width, window, ctx_len = settings["key_width"], settings["window"], op.options.forms.context.ctx_len
    slides = window and not 0 < ctx_len <= window
    fits = width == settings["value_width"] and not width % _WIDTH_MULTIPLE
    if slides or settings["softcap"] or not fits or op.has_input(LOOKAHEAD):
        return in_blocks(portable.attention)(op, query, key, value, sinks, states=states, **settings)
    heads, kv_heads, scale = settings["heads"], settings["kv_heads"], settings["scale"]
    caches = [_written(op, *pair, kv_heads, width) for pair in zip(states, (key, value), strict=True)]
    # Given no keys and values of its own, the operator only reads the caches.
    nothing = _as_stored(op, op.cut(key, 1, 0, 0))
    first = op.GroupQueryAttention(
        *(_as_stored(op, op.cut(query, 1, 0, FUSED_QUERIES)), nothing, nothing, *caches),
        *(op.shared(_last_places), op.shared(_longest), *[None] * 4),
        None if sinks is None else _as_stored(op, sinks),
        domain=CONTRIB,
        num_heads=heads,
        kv_num_heads=kv_heads,
        scale=scale,
    )
    others = _by_products(op, query, caches, sinks, (kv_heads, heads // kv_heads, width), scale)
    result = op.Concat(op.to_float(first), *others, axis=1)
    # The result for padding is undefined, and a NaN there would get into a recurrent state.
    return result if op.options.forms.rows == 1 else op.Where(op.shared(tokens.is_real), result, 0.0)


def _written(op: LayerScope, state: State, chunk: Value, heads: int, width: int) -> Value:
    """Write a chunk [batch, seq, heads * width] into its cache, and return the cache."""
    by_head = _as_stored(op, op.Reshape(chunk, [0, 0, heads, width]))
    cache: Value = op.ScatterND(op.state(state, heads, "ctx_len", width), op.shared(_indices, heads), by_head)
    op.retain(state, cache)
    return cache


def _by_products(
    op: LayerScope,
    query: Value,
    caches: Sequence[Value],
    sinks: Any,
    shape: tuple[int, int, int],
    scale: float,
) -> list[Value]:
    """Return the results for the tokens past the fused operator's, in runs whose scores fit a binding.

    `shape` is the heads of keys, the heads of queries that share each, and their width. In a decode step
    the tensors here are empty, so next to nothing is dispatched.
    """
    forms, (kv_heads, group, width) = op.options.forms, shape
    keys, values = (op.Unsqueeze(op.to_float(op.Slice(x, [0], op.shared(_reach), [2])), [2]) for x in caches)
    keys, results = op.Transpose(keys, perm=[0, 1, 2, 4, 3]), []
    step = _most_in_binding((kv_heads * group + 1) * (forms.context.ctx_len + FUSED_QUERIES + 1))
    starts = range(FUSED_QUERIES, max(forms.longest_chunk or 0, FUSED_QUERIES + 1), step)
    for start, stop in itertools.pairwise([*starts, END]):
        own = op.Reshape(op.Mul(op.cut(query, 1, start, stop), scale), [0, 0, *shape])
        scores = op.MatMul(op.Transpose(own, perm=[0, 2, 3, 1, 4]), keys)
        scores = op.Where(op.shared(_is_ahead, start, stop), np.finfo(np.float32).min, scores)
        if sinks is None:
            weights = _softmax(op, scores)
        else:  # A sink is one more score, whose value is zero.
            column = op.Concat(op.Shape(scores, end=4), [1], axis=0)
            sink = op.Expand(op.Reshape(sinks, [kv_heads, group, 1, 1]), column)
            weights = op.cut(_softmax(op, op.Concat(sink, scores, axis=4)), 4, 1)
        mixed = op.Transpose(op.MatMul(weights, values), perm=[0, 3, 1, 2, 4])
        results.append(op.Reshape(mixed, [0, 0, kv_heads * group * width]))
    return results


def _softmax(op: Scope, scores: Value) -> Value:
    """Add a row for the while, since the provider's Softmax, like its ReduceMax, takes no empty tensor."""
    width = op.Max(op.Shape(scores, start=-1), 1)
    rows = op.Reshape(scores, op.Concat([-1], width, axis=0))
    weights = op.Softmax(op.Pad(rows, [0, 0, 1, 0]), axis=1)
    return op.Reshape(op.cut(weights, 0, 0, -1), op.Shape(scores), allowzero=1)


def _most_in_binding(floats: int) -> int:
    """Return how many runs of so many floats every adapter can bind at once, or 1 if it is fewer."""
    return max(1, options.SMALLEST_BINDING // (4 * floats))


def _as_stored(op: GraphBuilder, x: Any) -> Value:
    assert isinstance(op, Scope)
    stored: Value = op.Cast(x, to=ir.DataType.FLOAT16) if op.options.forms.fp16_cache else op.value(x)
    return stored


def _length(main: MainScope) -> Value:
    return main.dim(main.inputs["input_ids"], 1)


def _start(main: MainScope) -> Value:
    """Return the place of each row's first token, as [batch, 1]. An idle row reads from the cache's start."""
    return main.Max(main.once(tokens.first_position), 0)


def _indices(main: MainScope, heads: int) -> Value:
    """Return the row, head and place that each vector of a chunk is written to, as [batch, seq, heads, 3].

    Padding goes after a row's tokens, where the next ones replace it. That of an idle row goes to the last
    place, which no token takes.
    """
    first, last = main.once(tokens.first_position), main.Sub(main.once(MainScope.context_length), 1)
    places = main.Min(main.Add(first, main.count(main.once(_length))), last)
    places = main.Unsqueeze(main.at_least(places, main.Mul(main.to_int(main.Less(first, 0)), last)), [2, 3])
    rows = main.Reshape(main.count(main.dim(main.inputs["input_ids"], 0)), [-1, 1, 1, 1])
    others = main.Add(main.Mul(rows, [1, 0, 0]), np.arange(heads)[:, None] * [0, 1, 0])
    return main.Add(main.Mul(places, [0, 0, 1]), others)


def _last_places(main: MainScope) -> Value:
    """Return the place of each row's last token that the fused operator takes."""
    last = main.Add(main.once(_start), main.Sub(main.Min(main.once(_length), FUSED_QUERIES), 1))
    return main.Cast(main.Reshape(last, [-1]), to=ir.DataType.INT32)


def _longest(main: MainScope) -> Value:
    longest = main.Add(main.ReduceMax(main.to_float(main.once(_last_places)), keepdims=0), 1.0)
    return main.Cast(longest, to=ir.DataType.INT32)


def _reach(main: MainScope) -> Value:
    """Return how many places the products read, as a tensor of shape [1]. In a short chunk it is none."""
    # An input that is also an initializer has a default, so whoever drives the graph need not feed it.
    default = ir.tensor(np.array(np.iinfo(np.int32).max, np.int64), name=REACH)
    main.inputs[REACH] = main.initializers[REACH] = given = ir.val(
        REACH, ir.DataType.INT64, [], const_value=default
    )
    is_long = main.Min(main.Div(main.once(_length), FUSED_QUERIES + 1), 1)
    return main.Mul(main.Min(main.once(MainScope.context_length), given), is_long)


def _is_ahead(main: MainScope, start: int, stop: int) -> Value:
    """Return whether each place lies past each of some tokens, as [batch, 1, 1, tokens, places]."""
    own = main.Unsqueeze(main.cut(main.once(_float_positions), 1, start, stop), [1, 2, 4])
    return main.Greater(main.to_float(main.count(main.once(_reach))), own)


def _float_positions(main: MainScope) -> Value:
    return main.to_float(main.once(tokens.positions))
