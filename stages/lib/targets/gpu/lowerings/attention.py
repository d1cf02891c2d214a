"""Lowers attention over tokens to the provider's fused operator, and that over patches to products."""

from typing import Any

import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.interface import LOOKAHEAD
from stages.lib.ir.scope import LayerScope, MainScope, Scope
from stages.lib.ir.states import KEYS, VALUES
from stages.lib.targets.gpu.options import LONGEST_CHUNK
from stages.lib.targets.shared.contrib import CONTRIB
from stages.lib.targets.shared.kernels import attention as portable
from stages.lib.targets.shared.kernels import tokens

_WIDTH_MULTIPLE = 8


def attention(
    op: LayerScope, query: Value, key: Value, value: Value, sinks: Any = None, **settings: Any
) -> Value:
    """Lower to standard ONNX where the operator would ignore a soft cap or, in a captured step, a window.

    So too where tokens look ahead, since they need chunks that are too long for the operator.
    """
    width, window, ctx_len = settings["key_width"], settings["window"], op.options.forms.context.ctx_len
    slides = window and not 0 < ctx_len <= window
    fits = width == settings["value_width"] and not width % _WIDTH_MULTIPLE
    if slides or settings["softcap"] or not fits or op.has_input(LOOKAHEAD):
        return portable.attention(op, query, key, value, sinks, **settings)
    caches = [op.state(state, settings["kv_heads"], "ctx_len", width) for state in (KEYS, VALUES)]
    result, keys, values = op.GroupQueryAttention(
        *(query, key, value, *caches, op.shared(_last_places), op.shared(_longest), *[None] * 4, sinks),
        domain=CONTRIB,
        outputs=3,
        num_heads=settings["heads"],
        kv_num_heads=settings["kv_heads"],
        scale=settings["scale"],
    )
    op.retain(KEYS, keys)
    op.retain(VALUES, values)
    # An idle row's result is undefined, and a NaN there would get into a recurrent state.
    return result if op.options.forms.rows == 1 else op.Where(op.shared(tokens.is_real), result, 0.0)


def patch_attention(op: Scope, query: Value, key: Value, value: Value, *, heads: int, scale: float) -> Value:
    """Take one head at a time, so that the scores fit a buffer. An image is too long for the fused form."""

    def attend(head: int) -> Value:
        queries, keys, values = (op.Gather(x, head, axis=1) for x in (query, key, value))
        return op.MatMul(op.Softmax(op.Gemm(queries, keys, alpha=scale, transB=1), axis=-1), values)

    return op.Concat(*map(attend, range(heads)), axis=1)


def _chunk_length(main: MainScope) -> Value:
    """Return the chunk's length. One past the limit indexes out of range, so the run fails and is not wrong.

    Our runtime never feeds such a chunk, but a user of plain ONNX Runtime may.
    """
    ids = main.inputs["input_ids"]
    return main.Gather(main.Shape(ids), main.Add(main.Div(main.dim(ids, 1), LONGEST_CHUNK + 1), 1))


def _ends(main: MainScope) -> Value:
    """Return the place after each row's chunk, as [batch, 1].

    The operator knows no padding, so padding is written after a row's tokens, where the next ones replace it.
    """
    return main.Add(main.once(tokens.first_position), _chunk_length(main))


def _last_places(main: MainScope) -> Value:
    """Return where each row's chunk ends. That of an idle row goes to the cache's end, past all tokens."""
    is_idle = main.Less(main.once(tokens.first_position), 0)
    ends = main.Where(is_idle, main.once(MainScope.context_length), main.once(_ends))
    return main.Cast(main.Reshape(main.Sub(ends, 1), [-1]), to=ir.DataType.INT32)


def _longest(main: MainScope) -> Value:
    longest = main.ReduceMax(main.to_float(main.Max(main.once(_ends), 1)), keepdims=0)
    return main.Cast(longest, to=ir.DataType.INT32)
