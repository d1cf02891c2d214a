"""Lowers the gated delta rule: a token decays the state, corrects it towards its value, and reads it.

One token takes that step as it stands. A longer chunk is cut into blocks, within which all steps are solved
at once; the state passes from block to block.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.builder import END, GraphBuilder
from stages.lib.ir.scope import LayerScope
from stages.lib.ir.states import RECURRENT
from stages.lib.targets.shared.kernels import tokens
from stages.lib.targets.shared.kernels.state import recall

BLOCK = 64
_EPSILON = 1e-6
_FORGOTTEN = -30.0
"""A log decay below this leaves nothing in float32, and a block's sum of them stays within fp16."""
_ROW, _COLUMN = np.indices((BLOCK, BLOCK))


class _Tokens(NamedTuple):
    """Holds a chunk's inputs as [batch, heads, seq, width]. The last two have a width of 1."""

    query: Value
    key: Value
    value: Value
    log_decay: Value
    strength: Value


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
) -> Value:
    state, keep = recall(op, RECURRENT, value_heads, key_width, value_width)
    bounds = (0, key_heads * key_width, 2 * key_heads * key_width, END)
    query, key, value = (op.cut(qkv, 2, *span) for span in itertools.pairwise(bounds))
    real = op.Unsqueeze(op.shared(tokens.is_real), [3])

    def unit(x: Value) -> Value:
        x = op.Reshape(x, [0, 0, key_heads, key_width])
        squares = op.Unsqueeze(op.Einsum(x, x, equation="bshd,bshd->bsh"), [3])
        readers = np.arange(value_heads) // (value_heads // key_heads)
        return op.Gather(op.Div(x, op.Sqrt(op.Add(squares, _EPSILON))), readers, axis=2)

    by_token = (
        op.Mul(unit(query), key_width**-0.5),
        unit(key),
        op.Reshape(value, [0, 0, value_heads, value_width]),
        op.Unsqueeze(op.at_least(log_decay, _FORGOTTEN), [3]),
        op.Unsqueeze(strength, [3]),
    )
    chunk = _Tokens(*(op.Transpose(op.Where(real, x, 0.0), perm=[0, 2, 1, 3]) for x in by_token))
    result, state = _for_chunks(op, chunk, state, op.options.forms.chunks)
    keep(state)
    return op.Transpose(result, perm=[0, 2, 1, 3])


def _for_chunks(op: GraphBuilder, chunk: _Tokens, state: Value, lengths: Sequence[int]) -> Sequence[Value]:
    """Write the rule for chunks of these lengths, without control flow. For any length, it needs some."""
    if lengths == (1,):
        return _step(op, chunk, state)
    if len(lengths) == 1:
        return _unrolled(op, chunk, state, lengths[0])
    is_one_step = op.Equal(op.Gather(op.Shape(chunk.query), 2), 1)
    if not lengths:
        return op.choose(is_one_step, lambda op: _step(op, chunk, state), lambda op: _loop(op, chunk, state))
    both = zip(_step(op, chunk, state), _unrolled(op, chunk, state, max(lengths)), strict=True)
    return [op.Where(is_one_step, *either) for either in both]


def _step(op: GraphBuilder, token: _Tokens, state: Value) -> tuple[Value, Value]:
    """Return what one token reads, and the state after it."""
    # Cut to one token, so that the shapes also agree in a specialization that never takes this branch.
    token = _Tokens(*(op.cut(x, 2, 0, 1) for x in token))
    state = op.Mul(state, op.Exp(token.log_decay))
    correction = op.Mul(op.Sub(token.value, op.MatMul(token.key, state)), token.strength)
    state = op.Add(state, op.Mul(_transpose(op, token.key), correction))
    return op.MatMul(token.query, state), state


def _unrolled(op: GraphBuilder, chunk: _Tokens, state: Value, longest: int) -> tuple[Value, Value]:
    """Return what a chunk of at most `longest` tokens reads, and the state after it, block after block."""
    length, starts, reads = op.dim(chunk.query, 2), range(0, longest, BLOCK), []
    padding = op.Concat([0] * 6, op.Sub(len(starts) * BLOCK, length), [0], axis=0)
    padded = [op.Pad(x, padding) for x in chunk]
    for start in starts:
        read, state = _block(op, _Tokens(*(op.cut(x, 2, start, start + BLOCK) for x in padded)), state)
        reads.append(read)
    return op.Slice(op.Concat(*reads, axis=2), [0], length, [2]), state


def _loop(op: GraphBuilder, chunk: _Tokens, state: Value) -> tuple[Value, Value]:
    """Return what a chunk's tokens read, and the state after them, by looping over blocks."""
    length = op.dim(chunk.query, 2)
    count = op.Div(op.Add(length, BLOCK - 1), BLOCK)
    padding = op.Concat([0] * 6, op.Sub(op.Mul(count, BLOCK), length), [0], axis=0)
    shape = op.Concat([0, 0], count, [BLOCK, -1], axis=0)
    blocks = [op.Reshape(op.Pad(x, padding), shape) for x in chunk]

    body = op.nested()
    index, going = body.input("block", ir.DataType.INT64, ()), body.input("going", ir.DataType.BOOL, ())
    before = body.input("state", ir.DataType.FLOAT)
    read, after = _block(body, _Tokens(*(body.Gather(x, index, axis=2) for x in blocks)), before)
    outputs = [body.Identity(going), after, read]
    for output, like in zip(outputs, (going, before, before), strict=True):
        output.type = like.type
    loop = body.graph([index, going, before], outputs)
    state, reads = op.Loop(op.Squeeze(count, [0]), True, state, body=loop, outputs=2)

    joined = op.Concat([0, 0, -1], op.dim(state, 3), axis=0)
    return op.Slice(op.Reshape(op.Transpose(reads, perm=[1, 2, 0, 3, 4]), joined), [0], length, [2]), state


def _block(op: GraphBuilder, block: _Tokens, state: Value) -> tuple[Value, Value]:
    """Return what one block's tokens read, and the state after them."""
    up_to = op.value((_ROW >= _COLUMN).astype(np.float32))
    # Each decay is summed over its own span. A difference of running sums would cancel badly in fp16.
    spans = op.MatMul(up_to, op.Mul(block.log_decay, (_ROW > _COLUMN).astype(np.float32)))
    between = op.Mul(op.Exp(spans), up_to)
    since_start = op.Exp(op.MatMul(up_to, block.log_decay))
    until_end = op.cut(between, 2, BLOCK - 1)

    keys = _transpose(op, block.key)
    overlap = op.Mul(op.Mul(op.MatMul(block.key, keys), block.strength), between)
    surprise = op.Sub(block.value, op.Mul(op.MatMul(block.key, state), since_start))
    corrections = op.MatMul(_invert(op, overlap), op.Mul(surprise, block.strength))

    carried = op.Mul(op.MatMul(block.query, state), since_start)
    read = op.Add(carried, op.MatMul(op.Mul(op.MatMul(block.query, keys), between), corrections))
    written = op.MatMul(op.Mul(keys, until_end), corrections)
    return read, op.Add(op.Mul(state, op.cut(since_start, 2, BLOCK - 1)), written)


def _invert(op: GraphBuilder, matrix: Value) -> Value:
    """Invert I plus the strictly lower triangle, by doubling the size of the solved diagonal blocks.

    Every intermediate is part of the true inverse. The powers in a Neumann series would overflow fp16.
    """

    def corner(size: int) -> Value:
        inside = (_ROW // size == _COLUMN // size + 1) & (_ROW // size % 2 == 1)
        return op.Mul(matrix, inside.astype(np.float32))

    inverse = op.Sub(np.eye(BLOCK), corner(1))
    for size in (2**power for power in range(1, BLOCK.bit_length() - 1)):
        inverse = op.Sub(inverse, op.MatMul(op.MatMul(inverse, corner(size)), inverse))
    return inverse


def _transpose(op: GraphBuilder, x: Value) -> Value:
    return op.Transpose(x, perm=[0, 1, 3, 2])
