"""A short depthwise convolution over the tokens so far, as in front of a delta net."""

import numpy as np
from onnx_ir import Value

from stages.lib.ir.scope import LayerScope, MainScope
from stages.lib.ir.states import CONVOLUTION
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.targets.shared.kernels import tokens
from stages.lib.targets.shared.kernels.state import recall


def causal_conv(op: LayerScope, x: Value, weight: WeightSpec, *, groups: int, silu: int = 1) -> Value:
    channels, _, taps = weight.shape
    state, keep = recall(op, CONVOLUTION, groups, channels // groups, taps)
    history = op.Concat(op.Reshape(state, [0, channels, taps]), op.Transpose(x, perm=[0, 2, 1]), axis=2)
    newest = op.GatherElements(history, op.shared(newest_columns, channels, taps), axis=2)
    keep(op.Reshape(newest, [0, groups, -1, taps]))
    mixed = op.Conv(op.cut(history, 2, 1), weight, group=channels, kernel_shape=[taps])
    return op.Transpose(op.silu(mixed) if silu else mixed, perm=[0, 2, 1])


def newest_columns(main: MainScope, channels: int, taps: int) -> Value:
    """Return the columns of the last real tokens in state and chunk joined, as [batch, channels, taps]."""
    return main.Expand(main.Add(main.once(tokens.real_count), np.arange(taps)), [1, channels, 1])
