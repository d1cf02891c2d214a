"""Lowers a graph that takes whole texts, so that they lie end to end in one row with no padding.

    TextAttention(query, key, value, places, bias)    It reads each at an offset in its tensor's rows.
    Pool(hidden, weights, places)                     `mode` counts through `_MODES`.
    LayerNorm(x, weight, bias)
    Gelu(x)                                           With a `mode` of 1 it is the tanh approximation.

`places` is the input `TOKEN_PLACES`, whose zeros tell where the texts start.
"""

from dataclasses import replace
from typing import Any

import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.interface import TOKEN_PLACES
from stages.lib.ir.scope import Dialect, MainScope, Scope
from stages.lib.targets.cpu.own.fusions import fuse_text_attention
from stages.lib.targets.cpu.own.operators import emit

_MODES = ("first", "last", "max", "mean", "root")


def for_packed_texts(dialect: Dialect) -> Dialect:
    kernels = dict(dialect.kernels)
    kernels |= {"CountTokens": _count_tokens, "Gelu": _gelu, "Pool": _pool, "TextAttention": _attention}
    rewrites = {**dialect.rewrites, "LayerNormalization": _layer_norm}
    fusions = (*dialect.fusions, fuse_text_attention)
    return replace(dialect, kernels=kernels, rewrites=rewrites, fusions=fusions)


def _attention(
    op: Scope,
    query: Value,
    key: Value,
    value: Value,
    is_real: Value,
    bias: Value | None = None,
    *,
    reach: int = 0,
    **settings: Any,
) -> Value:
    return emit(op, "TextAttention", query, key, value, op.shared(_places), bias, **settings)


def _count_tokens(op: Scope, marks: Value) -> Value:
    """Count through the whole row, and take off what had been counted before each token's own text."""
    counts = op.CumSum(marks, 1)
    starts = op.Sub(op.count(op.dim(marks, 1)), op.shared(_places))
    return op.Sub(counts, op.GatherElements(op.Sub(counts, marks), starts, axis=1))


def _pool(op: Scope, hidden: Value, weights: Value, *, mode: str) -> Value:
    return emit(op, "Pool", hidden, weights, op.shared(_places), mode=_MODES.index(mode))


def _gelu(op: Scope, x: Value, *, tanh: int) -> Value:
    return emit(op, "Gelu", x, mode=tanh)


def _layer_norm(op: Scope, x: Value, *weights: Any, outputs: int, axis: int, epsilon: float) -> Value:
    if axis != -1:
        return op.LayerNormalization(x, *weights, axis=axis, epsilon=epsilon)
    return emit(op, "LayerNorm", x, *weights, epsilon=epsilon)


def _places(main: MainScope) -> Value:
    return main.inputs.setdefault(TOKEN_PLACES, ir.val(TOKEN_PLACES, ir.DataType.INT64, [1, "seq_len"]))
