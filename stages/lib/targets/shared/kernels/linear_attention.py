"""Lowers linear attention with a decay, as in Mamba-2: a token decays the state, adds to it, and reads it."""

import numpy as np
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.scope import LayerScope
from stages.lib.targets.shared.kernels.recurrence import FORGOTTEN, Decays, Rule, decays, recur, transpose
from stages.lib.targets.shared.kernels.state import Inputs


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
    def by_head(query: Value, key: Value, value: Value, log_decay: Value) -> list[Value]:
        shared = (op.Reshape(x, [0, 0, -1, key_width]) for x in (query, key))
        return [
            *(for_value_heads(op, x, key_heads, value_heads) for x in shared),
            op.Reshape(value, [0, 0, value_heads, value_width]),
            op.Unsqueeze(op.at_least(log_decay, FORGOTTEN), [3]),
        ]

    inputs = linear_inputs(query, key, value, log_decay, key_heads * key_width, value_heads, value_width)
    reads = recur(op, Rule(_step, _block), (value_heads, key_width, value_width), inputs, by_head)
    return op.Reshape(reads, [0, 0, -1])


def linear_inputs(
    query: Value, key: Value, value: Value, log_decay: Value, keys: int, heads: int, width: int
) -> Inputs:
    """`keys` is the width of all the keys together. `heads` and `width` are those of the values."""
    return [(query, keys), (key, keys), (value, heads * width), (log_decay, heads)]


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
    return read, op.Add(op.Mul(state, left.overall), written)


def _step(
    op: GraphBuilder, state: Value, query: Value, key: Value, value: Value, log_decay: Value
) -> tuple[Value, Value]:
    state = op.Add(op.Mul(state, op.Exp(log_decay)), op.Mul(transpose(op, key), value))
    return op.MatMul(query, state), state


def _block(
    op: GraphBuilder, state: Value, query: Value, key: Value, value: Value, log_decay: Value, *, size: int
) -> tuple[Value, Value]:
    return write_and_read(op, state, query, transpose(op, key), value, decays(op, log_decay, size))
