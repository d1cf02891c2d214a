"""Lowers a vision tower's geometry and attention, and places its outputs among the tokens."""

from onnx_ir import Value

from stages.lib.ir.scope import Scope

_NO_TOKEN = -2
"""No input has this id. An idle row has -1."""


def image_rows(op: Scope, ids: Value, first: Value, *, token: int) -> tuple[Value, Value, Value]:
    """Return which tokens are image tokens, the row of features for each, and the next unused row.

    A negative `first` says that there is no image, so that a generated image token is plain text.
    """
    is_image = op.Equal(ids, op.Where(op.Less(first, 0), _NO_TOKEN, token))
    seen = op.CumSum(op.Reshape(op.to_int(is_image), [1, -1]), 1)
    rows = op.Reshape(op.Add(seen, op.Sub(first, 1)), op.Shape(ids))
    return op.Unsqueeze(is_image, [2]), op.Where(is_image, rows, 0), op.Add(first, op.cut(seen, 1, -1))


def patch_grid(op: Scope, grid: Value, *, merge: int, side: int) -> tuple[Value, Value, Value]:
    """Return each patch's row and column, its four neighbours in a table of positions, and their weights.

    Patches come in the order in which they are merged. Only the shape of `grid` is read.
    """
    height, width = op.dim(grid, 2), op.dim(grid, 3)
    patch = op.Unsqueeze(op.count(op.Mul(height, width)), [1])
    token, inner, across = op.Div(patch, merge**2), op.Mod(patch, merge**2), op.Div(width, merge)
    row = op.Add(op.Mul(op.Div(token, across), merge), op.Div(inner, merge))
    column = op.Add(op.Mul(op.Mod(token, across), merge), op.Mod(inner, merge))

    def neighbours(position: Value, length: Value) -> tuple[Value, Value]:
        scaled, steps = op.Mul(position, side - 1), op.at_least(op.Sub(length, 1), 1)
        fraction = op.Div(op.to_float(op.Mod(scaled, steps)), op.to_float(steps))
        return op.at_most(op.Add(op.Div(scaled, steps), [0, 1]), side - 1), op.Concat(
            op.Sub(1.0, fraction), fraction, axis=1
        )

    (rows, row_weights), (columns, column_weights) = neighbours(row, height), neighbours(column, width)
    corners = op.Add(op.Unsqueeze(op.Mul(rows, side), [2]), op.Unsqueeze(columns, [1]))
    weights = op.Mul(op.Unsqueeze(row_weights, [2]), op.Unsqueeze(column_weights, [1]))
    return op.Concat(row, column, axis=1), op.Flatten(corners), op.Flatten(weights)


def patch_attention(op: Scope, query: Value, key: Value, value: Value, *, heads: int, scale: float) -> Value:
    """Let every patch attend to every other. The inputs are [patches, heads, width]."""
    scores = op.MatMul(op.Transpose(op.Mul(query, scale), perm=[1, 0, 2]), op.Transpose(key, perm=[1, 2, 0]))
    mixed = op.MatMul(op.Softmax(scores, axis=-1), op.Transpose(value, perm=[1, 0, 2]))
    return op.Flatten(op.Transpose(mixed, perm=[1, 0, 2]))
