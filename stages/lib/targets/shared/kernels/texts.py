"""Lowers the ops that mix the tokens of whole texts, where each text is a row that is padded on the right."""

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.scope import MainScope, Scope
from stages.lib.targets.shared.kernels.arithmetic import total

_HIDDEN = -(2.0**15)
"""It is finite even in fp16, and stays so when a softmax takes the largest score off it."""


def text_attention(
    op: Scope,
    query: Value,
    key: Value,
    value: Value,
    is_real: Value,
    bias: Value | None = None,
    *,
    heads: int,
    kv_heads: int,
    scale: float,
    window: int,
    causal: int,
    reach: int = 0,
) -> Value:
    def by_head(x: Value, count: int, *order: int) -> Value:
        x = op.Transpose(op.Reshape(x, [0, 0, count, -1]), perm=order)
        return x if count == heads else op.Gather(x, np.arange(heads) // (heads // count), axis=1)

    scores = op.MatMul(by_head(op.Mul(query, scale), heads, 0, 2, 1, 3), by_head(key, kv_heads, 0, 2, 3, 1))
    if bias is not None:
        scores = op.Add(scores, op.Gather(bias, op.shared(_ages, reach), axis=1))
    if window or causal:
        scores = op.Where(op.shared(_is_out_of_sight, window, causal), _HIDDEN, scores)
    scores = op.Where(op.Unsqueeze(is_real, [1, 2]), scores, _HIDDEN)
    mixed = op.MatMul(op.Softmax(scores, axis=-1), by_head(value, kv_heads, 0, 2, 1, 3))
    return op.Reshape(op.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1])


def count_tokens(op: Scope, marks: Value) -> Value:
    return op.to_int(op.CumSum(op.Cast(marks, to=ir.DataType.INT32), np.int32(1)))


def pool(op: Scope, hidden: Value, weights: Value, *, mode: str) -> Value:
    """Each token gets a share of at most 1 before anything is summed, so that no sum overflows fp16."""
    if mode == "max":
        marked = op.Where(op.Unsqueeze(op.Greater(weights, 0), [2]), hidden, _HIDDEN)
        return op.ReduceMax(marked, axes=[1], keepdims=0)
    shares = op.to_float(weights)
    if mode in ("first", "last"):
        counts = count_tokens(op, weights)
        is_chosen = op.Equal(counts, 1 if mode == "first" else op.cut(counts, 1, -1))
        shares = op.Where(is_chosen, shares, 0.0)
    else:
        shares = op.Div(shares, op.at_least(op.ReduceMax(shares, axes=[1]), 1.0))
        whole = op.at_least(total(op, shares, rank=2, axes=[1], keepdims=1), 1.0)
        shares = op.Div(shares, whole if mode == "mean" else op.Sqrt(whole))
    return op.Reshape(op.MatMul(op.Unsqueeze(shares, [1]), hidden), [0, -1])


def _ages(main: MainScope, offset: int) -> Value:
    """Return how far each query lies after each key, plus an offset, as [seq, seq]."""
    places = main.count(main.dim(main.inputs["input_ids"], 1))
    return main.Sub(main.Unsqueeze(main.Add(places, offset), [1]), places)


def _is_out_of_sight(main: MainScope, window: int, causal: int) -> Value:
    ages = main.once(_ages, 0)
    is_after = main.Less(ages, 0 if causal else 1 - window)
    return main.Greater(main.Where(is_after, window, ages), window - 1) if window else is_after
