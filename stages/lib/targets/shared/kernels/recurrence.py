"""Steps a recurrent state through a chunk, for any rule by which a token decays, writes and reads it.

One token takes the rule's step as it stands. A longer chunk is cut into blocks, within which all steps are
solved at once; the state passes from block to block.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.scope import LayerScope
from stages.lib.targets.shared.kernels import tokens
from stages.lib.targets.shared.kernels.arithmetic import exp

BLOCK = 64
ROW, COLUMN = np.indices((BLOCK, BLOCK))
FORGOTTEN = -30.0
"""A log decay below this leaves nothing in float32, and a block's sum of them stays within fp16."""
STEP_OR_BLOCKS = "The single step for a chunk of one token, and otherwise the blocks."
"""This is the doc string of each such Where, by which a target that fixes the shapes finds it."""

Update = Callable[..., tuple[Value, Value]]
"""Takes a builder, the state, and inputs [batch, heads, seq, width]. Gives the reads and the new state."""


class Rule(NamedTuple):
    """Says how one token, and how `BLOCK` of them, update the state. Inputs of zero must leave it alone."""

    step: Update
    block: Update


class Decays(NamedTuple):
    """How much of what was written is left, over the spans of one block."""

    between: Value
    """From each column's token to each row's, and 0 where that would be backwards."""
    since_start: Value
    until_end: Value


def recur(op: LayerScope, rule: Rule, state: Value, *inputs: Value) -> tuple[Value, Value]:
    """Return the tokens' reads and the new state. The inputs and reads are [batch, seq, heads, width]."""
    real = op.Unsqueeze(op.shared(tokens.is_real), [3])
    chunk = [op.Transpose(op.Where(real, x, 0.0), perm=[0, 2, 1, 3]) for x in inputs]
    reads, state = _for_chunks(op, rule, state, chunk, op.options.forms.chunks)
    return op.Transpose(reads, perm=[0, 2, 1, 3]), state


def decays(op: GraphBuilder, log_decay: Value) -> Decays:
    """Return a block's decays, from each token's own as [batch, heads, BLOCK, 1]."""
    up_to = op.value((ROW >= COLUMN).astype(np.float32))
    # Each decay is summed over its own span. A difference of running sums would cancel badly in fp16.
    spans = op.MatMul(up_to, op.Mul(log_decay, (ROW > COLUMN).astype(np.float32)))
    between = op.Mul(exp(op, spans), up_to)
    since_start = exp(op, op.MatMul(up_to, log_decay))
    return Decays(between, since_start, op.cut(between, 2, BLOCK - 1))


def transpose(op: GraphBuilder, x: Value) -> Value:
    return op.Transpose(x, perm=[0, 1, 3, 2])


def _for_chunks(
    op: GraphBuilder, rule: Rule, state: Value, chunk: Sequence[Value], lengths: Sequence[int]
) -> Sequence[Value]:
    """Write the rule for chunks of these lengths, without control flow. For any length, it needs some."""

    def step(op: GraphBuilder) -> tuple[Value, Value]:
        # Cut to one token, so that the shapes also agree in a specialization that never takes this branch.
        return rule.step(op, state, *(op.cut(x, 2, 0, 1) for x in chunk))

    if lengths == (1,):
        return step(op)
    if len(lengths) == 1:
        return _unrolled(op, rule.block, state, chunk, lengths[0])
    is_one_step = op.Equal(op.Gather(op.Shape(chunk[0]), 2), 1)
    if not lengths:
        return op.choose(is_one_step, step, lambda op: _loop(op, rule.block, state, chunk))
    both = zip(step(op), _unrolled(op, rule.block, state, chunk, max(lengths)), strict=True)
    return [_step_or_blocks(op, is_one_step, *either) for either in both]


def _step_or_blocks(op: GraphBuilder, is_one_step: Value, step: Value, blocks: Value) -> Value:
    chosen: Value = op.Where(is_one_step, step, blocks)
    op.nodes[-1].doc_string = STEP_OR_BLOCKS
    return chosen


def _unrolled(
    op: GraphBuilder, block: Update, state: Value, chunk: Sequence[Value], longest: int
) -> tuple[Value, Value]:
    """Return what a chunk of at most `longest` tokens reads, and the state after it, block after block."""
    length, starts, reads = op.dim(chunk[0], 2), range(0, longest, BLOCK), []
    padding = op.Concat([0] * 6, op.Sub(len(starts) * BLOCK, length), [0], axis=0)
    padded = [op.Pad(x, padding) for x in chunk]
    for start in starts:
        read, state = block(op, state, *(op.cut(x, 2, start, start + BLOCK) for x in padded))
        reads.append(read)
    return op.Slice(op.Concat(*reads, axis=2), [0], length, [2]), state


def _loop(op: GraphBuilder, block: Update, state: Value, chunk: Sequence[Value]) -> tuple[Value, Value]:
    """Return what a chunk's tokens read, and the state after them, by looping over blocks."""
    length = op.dim(chunk[0], 2)
    count = op.Div(op.Add(length, BLOCK - 1), BLOCK)
    padding = op.Concat([0] * 6, op.Sub(op.Mul(count, BLOCK), length), [0], axis=0)
    shape = op.Concat([0, 0], count, [BLOCK, -1], axis=0)
    blocks = [op.Reshape(op.Pad(x, padding), shape) for x in chunk]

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
