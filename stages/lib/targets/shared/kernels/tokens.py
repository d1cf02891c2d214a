"""What the positions say about a chunk. These run in the main graph, once for all layers."""

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.interface import NUM_LOGITS
from stages.lib.ir.scope import MainScope, Scope


def positions(main: MainScope) -> Value:
    """Return each token's position in its sequence, or -1 for padding, as [batch, seq]."""
    ids = main.inputs["position_ids"]
    return main.Gather(ids, 0) if ids.shape and len(ids.shape) == 3 else ids


def is_real(main: MainScope) -> Value:
    """Return whether each token is real and not padding, as [batch, seq, 1]."""
    return main.Unsqueeze(main.GreaterOrEqual(main.once(positions), 0), [2])


def real_count(main: MainScope) -> Value:
    """Return the number of real tokens in each row, as [batch, 1, 1]."""
    return main.ReduceSum(main.to_int(main.once(is_real)), [1])


def last_position(main: MainScope) -> Value:
    """Return the position of each row's last token, as [batch, 1]. It is 0 for a row of padding."""
    return main.Max(main.ReduceMax(main.once(positions), axes=[1]), 0)


def starts_afresh(main: MainScope) -> Value:
    """Return whether each row's chunk begins a sequence, as [batch, 1, 1, 1]."""
    return main.Unsqueeze(main.Equal(main.cut(main.once(positions), 1, 0, 1), 0), [2, 3])


def is_one_step(main: MainScope) -> Value:
    """Return whether the chunk has a single token. This is a constant once shapes are fixed."""
    return main.Equal(main.dim(main.inputs["input_ids"], 1), 1)


def slots(main: MainScope) -> Value:
    """Return the slot that holds each row's state, as [batch, 1]."""
    return main.batch_index


def last_token(op: Scope, hidden: Value) -> Value:
    """Return the hidden state of each row's last real token, as [batch, 1, width]."""
    return op.GatherND(hidden, op.Max(op.Sub(op.shared(real_count), 1), 0), batch_dims=1)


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
