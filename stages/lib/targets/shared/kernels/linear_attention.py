"""Lowers linear attention with a decay, as in Mamba-2: a token decays the state, adds to it, and reads it."""

import numpy as np
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.scope import LayerScope
from stages.lib.ir.states import RECURRENT
from stages.lib.targets.shared.kernels.recurrence import (
    BLOCK,
    FORGOTTEN,
    Decays,
    Rule,
    decays,
    recur,
    transpose,
)
from stages.lib.targets.shared.kernels.state import recall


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
    state, keep = recall(op, RECURRENT, value_heads, key_width, value_width)
    reads, state = recur(
        op,
        Rule(_step, _block),
        state,
        *(
            for_value_heads(op, op.Reshape(x, [0, 0, -1, key_width]), key_heads, value_heads)
            for x in (query, key)
        ),
        op.Reshape(value, [0, 0, value_heads, value_width]),
        op.Unsqueeze(op.at_least(log_decay, FORGOTTEN), [3]),
    )
    keep(state)
    return op.Reshape(reads, [0, 0, -1])


def for_value_heads(op: GraphBuilder, x: Value, key_heads: int, value_heads: int) -> Value:
    """Repeat each head of [batch, seq, key_heads, width] for the value heads that share it."""
    return op.Gather(x, np.arange(value_heads) // (value_heads // key_heads), axis=2)


def write_and_read(
    op: GraphBuilder, state: Value, query: Value, keys: Value, value: Value, left: Decays
) -> tuple[Value, Value]:
    """Return what a block's tokens read, and the state after them. `keys` has a column for each token."""
    carried = op.Mul(op.MatMul(query, state), left.since_start)
    read = op.Add(carried, op.MatMul(op.Mul(op.MatMul(query, keys), left.between), value))
    written = op.MatMul(op.Mul(keys, left.until_end), value)
    return read, op.Add(op.Mul(state, op.cut(left.since_start, 2, BLOCK - 1)), written)


def _step(
    op: GraphBuilder, state: Value, query: Value, key: Value, value: Value, log_decay: Value
) -> tuple[Value, Value]:
    state = op.Add(op.Mul(state, op.Exp(log_decay)), op.Mul(transpose(op, key), value))
    return op.MatMul(query, state), state


def _block(
    op: GraphBuilder, state: Value, query: Value, key: Value, value: Value, log_decay: Value
) -> tuple[Value, Value]:
    return write_and_read(op, state, query, transpose(op, key), value, decays(op, log_decay))
