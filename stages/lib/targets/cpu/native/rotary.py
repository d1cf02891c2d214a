"""Lowers rotary embeddings. As in transformers, angles are computed for the chunk's tokens only."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from stages.lib.ir.scope import MainScope, Scope
from stages.lib.targets.cpu.native import CONTRIB


def angles(
    op: Scope,
    position_ids: Value,
    *,
    frequencies: Sequence[float],
    axes: Sequence[int],
    scale: float,
    positions: int,
) -> tuple[Value, Value]:
    by_token = op.Transpose(op.to_float(position_ids), perm=[1, 2, 0])
    own = op.Gather(by_token, list(axes), axis=2) if any(axes) else op.cut(by_token, 2, 0, 1)
    radians = op.Mul(own, np.array(frequencies))
    cos, sin = op.Cos(radians), op.Sin(radians)
    return (cos, sin) if scale == 1 else (op.Mul(cos, scale), op.Mul(sin, scale))


def rotate(op: Scope, x: Value, cos: Value, sin: Value, *, heads: int, width: int, turned: int = 0) -> Value:
    """Rotate each head. The operator looks angles up by position, so it gets a row for each token."""
    turned = turned or width
    tables = [op.Flatten(op.cut(table, 2, 0, turned // 2), axis=2) for table in (cos, sin)]
    return op.RotaryEmbedding(
        x, op.shared(_token_numbers), *tables, domain=CONTRIB, num_heads=heads, rotary_embedding_dim=turned
    )


def _token_numbers(main: MainScope) -> Value:
    ids = main.inputs["input_ids"]
    return main.Reshape(main.Range(0, main.Size(ids), 1), main.Shape(ids))
