"""Lowers the gated delta rule: a token decays the state, corrects it towards its value, and reads it."""

import itertools
from collections.abc import Callable

import numpy as np
from onnx_ir import Value

from stages.lib.ir.builder import END, GraphBuilder
from stages.lib.ir.scope import LayerScope
from stages.lib.targets.shared.kernels.arithmetic import rms_norm
from stages.lib.targets.shared.kernels.linear_attention import for_value_heads, write_and_read
from stages.lib.targets.shared.kernels.recurrence import FORGOTTEN, Rule, decays, recur, transpose
from stages.lib.targets.shared.kernels.state import Inputs

_EPSILON = 1e-6


def delta_rule(
    op: LayerScope,
    qkv: Value,
    log_decay: Value,
    strength: Value,
    *,
    key_heads: int,
    value_heads: int,
    key_width: int,
    value_width: int,
    norm: Callable[..., Value] = rms_norm,
) -> Value:
    bounds = (0, key_heads * key_width, 2 * key_heads * key_width, END)

    def unit(x: Value) -> Value:
        x = op.Reshape(x, [0, 0, key_heads, key_width])
        x = norm(op, x, np.full(key_width, key_width**-0.5), epsilon=_EPSILON / key_width)
        return for_value_heads(op, x, key_heads, value_heads)

    def by_head(qkv: Value, log_decay: Value, strength: Value) -> list[Value]:
        query, key, value = (op.cut(qkv, 2, *span) for span in itertools.pairwise(bounds))
        return [
            op.Mul(unit(query), key_width**-0.5),
            unit(key),
            op.Reshape(value, [0, 0, value_heads, value_width]),
            op.Unsqueeze(op.at_least(log_decay, FORGOTTEN), [3]),
            op.Unsqueeze(strength, [3]),
        ]

    inputs = delta_inputs(qkv, log_decay, strength, key_heads * key_width, value_heads, value_width)
    return recur(op, Rule(_step, _block), (value_heads, key_width, value_width), inputs, by_head)


def delta_inputs(qkv: Value, log_decay: Value, strength: Value, keys: int, heads: int, width: int) -> Inputs:
    """`keys` is the width of all the keys together. `heads` and `width` are those of the values."""
    return [(qkv, 2 * keys + heads * width), (log_decay, heads), (strength, heads)]


def _step(
    op: GraphBuilder, state: Value, query: Value, key: Value, value: Value, log_decay: Value, strength: Value
) -> tuple[Value, Value]:
    state = op.Mul(state, op.Exp(log_decay))
    correction = op.Mul(op.Sub(value, op.MatMul(key, state)), strength)
    state = op.Add(state, op.Mul(transpose(op, key), correction))
    return op.MatMul(query, state), state


def _block(op: GraphBuilder, state: Value, *inputs: Value, size: int) -> tuple[Value, Value]:
    """Solve for the corrections that the block's tokens write, which makes the rest linear attention."""
    query, key, value, log_decay, strength = inputs
    left, keys = decays(op, log_decay, size), transpose(op, key)
    overlap = op.Mul(op.Mul(op.MatMul(key, keys), strength), left.between)
    surprise = op.Sub(value, op.Mul(op.MatMul(key, state), left.since_start))
    corrections = op.MatMul(_invert(op, overlap, size), op.Mul(surprise, strength))
    return write_and_read(op, state, query, keys, corrections, left)


def _invert(op: GraphBuilder, matrix: Value, rows: int) -> Value:
    """Invert I plus the strictly lower triangle, by doubling the size of the solved diagonal blocks.

    Every intermediate is part of the true inverse. The powers in a Neumann series would overflow fp16.
    """
    row, column = np.indices((rows, rows))

    def corner(size: int) -> Value:
        inside = (row // size == column // size + 1) & (row // size % 2 == 1)
        return op.Mul(matrix, inside.astype(np.float32))

    inverse = op.Sub(np.eye(rows), corner(1))
    for size in (2**power for power in range(1, (rows - 1).bit_length())):
        inverse = op.Sub(inverse, op.MatMul(op.MatMul(inverse, corner(size)), inverse))
    return inverse
