"""Steps a recurrent state through a chunk, for any rule by which a token decays, writes and reads it.

One token takes the rule's step as it stands. A longer chunk is cut into blocks, within which all steps are
solved at once; the state passes from block to block. A token with its guesses makes one small block.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.scope import LayerScope
from stages.lib.targets.shared.kernels.arithmetic import exp
from stages.lib.targets.shared.kernels.state import Inputs, short_or_long, through_state

BLOCK = 64
FORGOTTEN = -30.0
"""A log decay below this leaves nothing in float32, and a block's sum of them stays within fp16."""

Update = Callable[..., tuple[Value, Value]]
"""Takes a builder, the state, and inputs [batch, heads, seq, width]. Gives the reads and the new state."""


class Rule(NamedTuple):
    """Says how one token, and a block of `size`, update the state. Inputs of zero must leave it alone."""

    step: Update
    block: Update


class Decays(NamedTuple):
    """How much of what was written is left, over the spans of one block."""

    between: Value
    """From each column's token to each row's, and 0 where that would be backwards."""
    since_start: Value
    until_end: Value
    overall: Value


def recur(
    op: LayerScope,
    rule: Rule,
    shape: tuple[int, ...],
    inputs: Inputs,
    by_head: Callable[..., Sequence[Value]],
) -> Value:
    """Return what the tokens read from a state of that shape, as [batch, seq, heads, width].

    `by_head` makes the rule's inputs from the op's, with the same axes as the result.
    """

    def advance(lengths: Sequence[int], state: Value, is_real: Value, *given: Value) -> tuple[Value, Value]:
        real = op.Unsqueeze(is_real, [3])
        chunk = [op.Transpose(op.Where(real, x, 0.0), perm=[0, 2, 1, 3]) for x in by_head(*given)]
        reads, state = _for_chunks(op, rule, state, chunk, lengths)
        return op.Transpose(reads, perm=[0, 2, 1, 3]), state

    return through_state(op, shape, inputs, partial(advance, op.options.forms.chunks), partial(advance, (1,)))


def decays(op: GraphBuilder, log_decay: Value, size: int = BLOCK) -> Decays:
    """Return a block's decays, from each token's own as [batch, heads, size, 1]."""
    row, column = np.indices((size, size))
    up_to = op.value((row >= column).astype(np.float32))
    # Each decay is summed over its own span. A difference of running sums would cancel badly in fp16.
    spans = op.MatMul(up_to, op.Mul(log_decay, (row > column).astype(np.float32)))
    between = op.Mul(exp(op, spans), up_to)
    since_start = exp(op, op.MatMul(up_to, log_decay))
    return Decays(between, since_start, op.cut(between, 2, size - 1), op.cut(since_start, 2, size - 1))


def transpose(op: GraphBuilder, x: Value) -> Value:
    return op.Transpose(x, perm=[0, 1, 3, 2])


def _for_chunks(
    op: LayerScope, rule: Rule, state: Value, chunk: Sequence[Value], lengths: Sequence[int]
) -> Sequence[Value]:
    """Write the rule for chunks of these lengths, without control flow. For any length, it needs some.

    A length of 1 stands for a decode step, with any guesses that the program can check in it.
    """
    longest = op.options.forms.context.longest_step

    def step(op: GraphBuilder, size: int = longest) -> tuple[Value, Value]:
        # Cut short, so that the shapes also agree in a specialization that never takes this branch.
        first = [op.cut(x, 2, 0, size) for x in chunk]
        if size == 1:
            return rule.step(op, state, *first)
        reads, after = _unrolled(op, rule.block, state, first, size, size)
        return _padded(op, [reads], op.dim(chunk[0], 2))[0], after

    if lengths == (1,):
        return step(op)
    if len(lengths) == 1:
        return _unrolled(op, rule.block, state, chunk, lengths[0], BLOCK)
    seq_len = op.Gather(op.Shape(chunk[0]), 2)
    if not lengths:
        blocks = partial(_loop, block=partial(rule.block, size=BLOCK), state=state, chunk=chunk)
        return op.choose(op.Equal(seq_len, 1), partial(step, size=1), blocks)
    both = zip(step(op), _unrolled(op, rule.block, state, chunk, max(lengths), BLOCK), strict=True)
    return [short_or_long(op, seq_len, *either) for either in both]


def _unrolled(
    op: GraphBuilder, block: Update, state: Value, chunk: Sequence[Value], longest: int, size: int
) -> tuple[Value, Value]:
    """Return what a chunk of at most `longest` tokens reads, and the state after it, block after block."""
    starts, reads = range(0, longest, size), []
    padded = _padded(op, chunk, op.value(len(starts) * size))
    for start in starts:
        read, state = block(op, state, *(op.cut(x, 2, start, start + size) for x in padded), size=size)
        reads.append(read)
    return op.Slice(op.Concat(*reads, axis=2), [0], op.dim(chunk[0], 2), [2]), state


def _padded(op: GraphBuilder, chunk: Sequence[Value], length: Value) -> list[Value]:
    """Add tokens of zeros to each tensor, up to a length."""
    padding = op.Concat([0] * 6, op.Sub(length, op.dim(chunk[0], 2)), [0], axis=0)
    return [op.Pad(x, padding) for x in chunk]


def _loop(op: GraphBuilder, block: Update, state: Value, chunk: Sequence[Value]) -> tuple[Value, Value]:
    """Return what a chunk's tokens read, and the state after them, by looping over blocks."""
    length = op.dim(chunk[0], 2)
    count = op.Div(op.Add(length, BLOCK - 1), BLOCK)
    shape = op.Concat([0, 0], count, [BLOCK, -1], axis=0)
    blocks = [op.Reshape(x, shape) for x in _padded(op, chunk, op.Mul(count, BLOCK))]

    body = op.nested()
    index, going = body.input("block", ir.DataType.INT64, ()), body.input("going", ir.DataType.BOOL, ())
    before = body.input("state", ir.DataType.FLOAT)
    read, after = block(body, before, *(body.Gather(x, index, axis=2) for x in blocks))
    outputs = [body.Identity(going), after, read]
    for output, like in zip(outputs, (going, before, before), strict=True):
        output.type = like.type
    loop = body.graph([index, going, before], outputs)
    state, reads = op.Loop(op.Squeeze(count, [0]), True, state, body=loop, outputs=2)

    joined = op.Concat([0, 0, -1], op.dim(state, 3), axis=0)
    return op.Slice(op.Reshape(op.Transpose(reads, perm=[1, 2, 0, 3, 4]), joined), [0], length, [2]), state
