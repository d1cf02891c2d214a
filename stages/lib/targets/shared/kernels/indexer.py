"""Lowers the indexer of sparse attention, which lets a token attend to only the best of those before it.

A *candidate* is a run of `group` tokens that are chosen or dropped together. Its key lies at the place of its
last token, so the state is written, rewound and moved like any other of its kind.
"""

from collections.abc import Callable

import numpy as np
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.scope import LayerScope, MainScope
from stages.lib.ir.states import INDEX_KEYS
from stages.lib.targets.shared.kernels import cache, tokens

Reach = Callable[[MainScope], Value]
"""Gives the number of places that a run attends over, as a tensor of shape [1]."""


def index_keys(
    op: LayerScope, keys: Value, *, width: int, group: int, reach: Reach = cache.read_length
) -> Value:
    state = cache.write_at_positions(op, INDEX_KEYS, op.Unsqueeze(keys, [1]), 1, width)
    places = op.shared(_candidate_places, group, reach)
    return op.Squeeze(op.options.state_access.read(op, state, tokens.slots_of(op), places), [1])


def drop_candidates(op: LayerScope, scores: Value, *, k: int, group: int) -> Value:
    # A top-k needs k candidates. Those that are added lie past every token, like any that is incomplete.
    missing = op.at_least(op.Sub(k, op.dim(scores, 2)), 0)
    scores = op.Pad(scores, op.Concat([0] * 5, missing, axis=0))
    ends = _ends(op, op.dim(scores, 2), group)
    is_complete = op.GreaterOrEqual(op.Unsqueeze(op.shared(tokens.positions), [2]), ends)
    _, best = op.TopK(op.Where(is_complete, scores, -np.inf), [k], axis=-1, outputs=2)
    best = op.Flatten(best, axis=2)
    zeros = op.ConstantOfShape(op.Shape(best))
    dropped = op.ScatterElements(op.Flatten(op.to_float(is_complete), axis=2), best, zeros, axis=1)
    return op.Greater(op.Reshape(dropped, op.Shape(scores)), 0.0)


def _candidate_places(main: MainScope, group: int, reach: Reach) -> Value:
    """Return where the keys lie, as [batch, 1, candidates]. Place 0 stands in for those not yet written."""
    ends = _ends(main, main.Div(main.Add(main.once(reach), group - 1), group), group)
    return main.Unsqueeze(main.Where(main.Greater(ends, main.once(tokens.last_position)), 0, ends), [1])


def _ends(op: GraphBuilder, count: Value, group: int) -> Value:
    """Return the position of the last token of each of so many candidates."""
    return op.Add(op.Mul(op.count(count), group), group - 1)
