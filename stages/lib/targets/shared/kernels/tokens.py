"""What the positions say about a chunk. These run in the main graph, once for all layers."""

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.interface import LOGITS_TO_KEEP, LOOKAHEAD, NUM_LOGITS
from stages.lib.ir.scope import MainScope, Scope


def positions(main: MainScope) -> Value:
    """Return each token's position in its sequence, or -1 for padding, as [batch, seq]."""
    ids = main.inputs["position_ids"]
    return main.Gather(ids, 0) if ids.shape and len(ids.shape) == 3 else ids


def lookahead(main: MainScope) -> Value:
    """Return how many later tokens each token attends to, as [batch, seq]."""
    return main.inputs[LOOKAHEAD]


def is_real(main: MainScope) -> Value:
    """Return whether each token is real and not padding, as [batch, seq, 1]."""
    return main.Unsqueeze(main.GreaterOrEqual(main.once(positions), 0), [2])


def first_position(main: MainScope) -> Value:
    """Return the position of each row's first token, as [batch, 1]. It is -1 for a row of padding."""
    return main.cut(main.once(positions), 1, 0, 1)


def last_position(main: MainScope) -> Value:
    """Return the position of each row's last token, as [batch, 1]. It is -1 for a row of padding."""
    return main.ReduceMax(main.once(positions), axes=[1])


def last_column(main: MainScope) -> Value:
    """Return the index in the chunk of each row's last token, as [batch, 1]. It is 0 for a row of padding."""
    return main.ArgMax(main.Cast(main.once(positions), to=ir.DataType.INT32), axis=1)


def real_count(main: MainScope) -> Value:
    """Return the number of real tokens in each row, as [batch, 1, 1]."""
    has_any = main.to_int(main.GreaterOrEqual(main.once(first_position), 0))
    return main.Unsqueeze(main.Add(main.once(last_column), has_any), [2])


def starts_afresh(main: MainScope) -> Value:
    """Return whether each row's chunk begins a sequence, as [batch, 1, 1, 1]."""
    return main.Unsqueeze(main.Equal(main.once(first_position), 0), [2, 3])


def span_starts(main: MainScope, length: int) -> Value:
    """Return each token's position rounded down to a multiple of `length`, as [batch, 1, seq, 1]."""
    own = main.Unsqueeze(main.once(positions), [1, 3])
    return main.Sub(own, main.Mod(main.Add(own, length), length))  # The dividend is never negative.


def token_positions(op: Scope) -> Value:
    return op.at_least(op.shared(positions), 0)


def slots_of(op: Scope) -> Value | None:
    """Return the slot that holds each row's state, as [batch, 1], or None if row b has slot b."""
    return op.shared(_slots) if op.options.slots else None


def _slots(main: MainScope) -> Value:
    """Give idle rows, whose `batch_index` is -1, a slot that no other row has.

    They are all padding, so they write back what they read. In a busy slot that would undo its step. While
    any row is idle, one of the first `batch` slots is free.
    """
    named = main.batch_index
    is_named = main.Cast(main.Equal(named, main.count(main.dim(named, 0))), to=ir.DataType.INT32)
    free = main.ArgMax(main.Sub(np.int32(1), main.ReduceMax(is_named, axes=[0])), axis=1)
    return main.Where(main.Less(named, 0), free, named)


def last_token(op: Scope, hidden: Value) -> Value:
    """Return the hidden state of each row's last real token, as [batch, 1, width].

    In a program that checks guesses, return those of its last `num_logits_to_keep`. A row with fewer real
    tokens gives its first so many columns, as in QEfficient.
    """
    if op.options.forms.context.guesses:
        return op.GatherND(hidden, op.shared(_kept_columns), batch_dims=1)
    return op.GatherND(hidden, op.Unsqueeze(op.shared(last_column), [2]), batch_dims=1)


def _kept_columns(main: MainScope) -> Value:
    main.inputs[LOGITS_TO_KEEP] = port = ir.val(LOGITS_TO_KEEP, ir.DataType.INT64, [LOGITS_TO_KEEP, 1])
    count = main.dim(port, 0)
    first = main.at_least(main.Sub(main.once(real_count), count), 0)
    return main.Add(first, main.Unsqueeze(main.count(count), [1]))


def last_tokens(op: Scope, hidden: Value) -> Value:
    """Return the hidden states of each row's last `num_logits` real tokens, as [batch, num_logits, width].

    A target whose shapes are free uses this in place of `last_token`. A shorter row repeats its first token.
    """
    return op.GatherND(hidden, op.shared(_last_columns), batch_dims=1)


def _last_columns(main: MainScope) -> Value:
    # An input that is also an initializer has a default, so whoever drives the graph need not feed it.
    default = ir.tensor(np.array(1, np.int64), name=NUM_LOGITS)
    count = ir.val(NUM_LOGITS, ir.DataType.INT64, [], const_value=default)
    main.inputs[NUM_LOGITS] = main.initializers[NUM_LOGITS] = count
    back = main.Unsqueeze(main.Range(count, 0, -1), [1])
    return main.Max(main.Sub(main.once(real_count), back), 0)
