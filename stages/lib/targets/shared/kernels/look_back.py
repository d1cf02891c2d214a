"""Gives each token the few tokens before it, which may have come in earlier chunks."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from stages.lib.ir.builder import END
from stages.lib.ir.scope import LayerScope
from stages.lib.ir.states import State
from stages.lib.targets.shared.kernels import tokens
from stages.lib.targets.shared.kernels.state import recall


def look_back(op: LayerScope, x: Value, *, state: str, distances: Sequence[int], width: int) -> Value:
    span = max(*distances, 1)

    def joined(earlier: Value, x: Value) -> Value:
        return op.Concat(op.Squeeze(earlier, [1]), x, axis=1)

    def fold(earlier: Value, count: Value, x: Value) -> Value:
        rows = op.Add(count, np.arange(span)[:, None])
        return op.Unsqueeze(op.GatherND(joined(earlier, x), rows, batch_dims=1), [1])

    earlier, keep = recall(op, State(state, "recurrent"), (1, span, width), [(x, width)], fold)
    keep(fold(earlier, op.shared(tokens.real_count), x))
    history = joined(earlier, x)
    shifted = (op.cut(history, 1, span - distance, -distance or END) for distance in distances)
    return op.Concat(*(op.Unsqueeze(each, [2]) for each in shifted), axis=2)
