"""What the positions say about a chunk. These run in the main graph, once for all layers."""

from onnx_ir import Value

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
