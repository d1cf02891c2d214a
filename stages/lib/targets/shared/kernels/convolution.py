"""A short depthwise convolution over the tokens so far, as in front of a delta net."""

import numpy as np
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.scope import LayerScope, MainScope
from stages.lib.ir.states import CONVOLUTION
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.targets.shared.kernels import tokens
from stages.lib.targets.shared.kernels.state import recall


def causal_conv(op: LayerScope, x: Value, weight: WeightSpec, *, groups: int, silu: int = 1) -> Value:
    channels, _, taps = weight.shape

    def joined(state: Value, x: Value) -> Value:
        return op.Concat(op.Reshape(state, [0, channels, taps]), op.Transpose(x, perm=[0, 2, 1]), axis=2)

    def picked(history: Value, columns: Value) -> Value:
        return op.Reshape(op.GatherElements(history, columns, axis=2), [0, groups, -1, taps])

    def fold(state: Value, count: Value, pending: Value) -> Value:
        return picked(joined(state, pending), _columns_after(op, count, channels, taps))

    state, keep = recall(op, CONVOLUTION, (groups, channels // groups, taps), [(x, channels)], fold)
    history = joined(state, x)
    keep(picked(history, op.shared(newest_columns, channels, taps)))
    mixed = op.Conv(op.cut(history, 2, 1), weight, group=channels, kernel_shape=[taps])
    return op.Transpose(op.silu(mixed) if silu else mixed, perm=[0, 2, 1])


def newest_columns(main: MainScope, channels: int, taps: int) -> Value:
    """Return the columns of the last real tokens in state and chunk joined, as [batch, channels, taps]."""
    return _columns_after(main, main.once(tokens.real_count), channels, taps)


def _columns_after(op: GraphBuilder, count: Value, channels: int, taps: int) -> Value:
    return op.Expand(op.Add(count, np.arange(taps)), [1, channels, 1])
