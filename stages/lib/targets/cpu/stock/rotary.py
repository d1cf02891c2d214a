"""Lowers rotary embeddings. As in transformers, angles are computed for the chunk's tokens only."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import Value

from stages.lib.ir.scope import Scope


def angles(
    op: Scope,
    position_ids: Value,
    *,
    frequencies: Sequence[float],
    axes: Sequence[int],
    scale: float,
    positions: int,
    emit: Callable[[str, Value], Value] | None = None,
) -> tuple[Value, Value]:
    """Return the cos and sin. `emit` writes those two operators, for a dialect that has its own."""
    by_token = op.Transpose(op.to_float(position_ids), perm=[1, 2, 0])
    own = op.Gather(by_token, list(axes), axis=2) if any(axes) else op.cut(by_token, 2, 0, 1)
    radians = op.Mul(own, np.array(frequencies))
    cos, sin = ((emit or op.emit)(name, radians) for name in ("Cos", "Sin"))
    return (cos, sin) if scale == 1 else (op.Mul(cos, scale), op.Mul(sin, scale))
