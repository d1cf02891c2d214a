"""Gives each token the few tokens before it, which may have come in earlier chunks."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from stages.lib.ir.builder import END
from stages.lib.ir.scope import LayerScope, MainScope
from stages.lib.ir.states import State
from stages.lib.targets.shared.kernels import tokens
from stages.lib.targets.shared.kernels.state import recall


def look_back(op: LayerScope, x: Value, *, state: str, distances: Sequence[int], width: int) -> Value:
    span = max(*distances, 1)
    earlier, keep = recall(op, State(state, "recurrent"), 1, span, width)
    history = op.Concat(op.Squeeze(earlier, [1]), x, axis=1)
    keep(op.Unsqueeze(op.GatherND(history, op.shared(_newest_rows, span), batch_dims=1), [1]))
    shifted = (op.cut(history, 1, span - distance, -distance or END) for distance in distances)
    return op.Concat(*(op.Unsqueeze(each, [2]) for each in shifted), axis=2)


def _newest_rows(main: MainScope, span: int) -> Value:
    """Return the rows of the last real tokens in state and chunk joined, as [batch, span, 1]."""
    return main.Add(main.once(tokens.real_count), np.arange(span)[:, None])
