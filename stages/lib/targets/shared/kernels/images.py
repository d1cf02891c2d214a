"""Lowers a vision tower's geometry and attention, and places its outputs among the tokens."""

import numpy as np
from onnx_ir import Value

from stages.lib.ir.scope import MainScope, Scope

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


def patch_positions(op: Scope, grid: Value, *, merge: int) -> Value:
    """Return each patch's row and column, as [patches, 2]. Only the shape of `grid` is read."""
    return op.Concat(*_rows_and_columns(op, grid, merge), axis=1)


def _rows_and_columns(op: Scope, grid: Value, merge: int) -> tuple[Value, Value]:
    """Return them as [patches, 1] each. Patches come in the order in which they are merged."""
    height, width = op.dim(grid, 2), op.dim(grid, 3)
    patch = op.Unsqueeze(op.count(op.Mul(height, width)), [1])
    token, inner, across = op.Div(patch, merge**2), op.Mod(patch, merge**2), op.Div(width, merge)
    row = op.Add(op.Mul(op.Div(token, across), merge), op.Div(inner, merge))
    return row, op.Add(op.Mul(op.Mod(token, across), merge), op.Mod(inner, merge))


def patch_neighbours(op: Scope, grid: Value, *, merge: int, side: int) -> tuple[Value, Value]:
    """Return each patch's four neighbours in a table of positions, and their weights."""
    height, width = op.dim(grid, 2), op.dim(grid, 3)
    row, column = _rows_and_columns(op, grid, merge)

    def neighbours(position: Value, length: Value) -> tuple[Value, Value]:
        scaled, steps = op.Mul(position, side - 1), op.at_least(op.Sub(length, 1), 1)
        fraction = op.Div(op.to_float(op.Mod(scaled, steps)), op.to_float(steps))
        return op.at_most(op.Add(op.Div(scaled, steps), [0, 1]), side - 1), op.Concat(
            op.Sub(1.0, fraction), fraction, axis=1
        )

    (rows, row_weights), (columns, column_weights) = neighbours(row, height), neighbours(column, width)
    corners = op.Add(op.Unsqueeze(op.Mul(rows, side), [2]), op.Unsqueeze(columns, [1]))
    weights = op.Mul(op.Unsqueeze(row_weights, [2]), op.Unsqueeze(column_weights, [1]))
    return op.Flatten(corners), op.Flatten(weights)


def patch_attention(op: Scope, query: Value, key: Value, value: Value, *, heads: int, scale: float) -> Value:
    """Let every patch attend to every other. The inputs are [patches, heads, width]."""
    scores = op.MatMul(op.Transpose(op.Mul(query, scale), perm=[1, 0, 2]), op.Transpose(key, perm=[1, 2, 0]))
    mixed = op.MatMul(op.Softmax(scores, axis=-1), op.Transpose(value, perm=[1, 0, 2]))
    return op.Flatten(op.Transpose(mixed, perm=[1, 0, 2]))


def window_attention(
    op: Scope, query: Value, key: Value, value: Value, *, heads: int, scale: float, merge: int, side: int
) -> Value:
    """Let each patch attend to those of its own window. The cost is linear in the number of patches.

    The patches are gathered into whole windows, whose seats beyond the image's edge are masked.
    """
    seated = op.shared(_seated_patches, merge, side)
    query, key, value = (op.Gather(x, op.at_least(seated, 0)) for x in (op.Mul(query, scale), key, value))
    scores = op.MatMul(op.Transpose(query, perm=[0, 2, 1, 3]), op.Transpose(key, perm=[0, 2, 3, 1]))
    scores = op.Where(op.Unsqueeze(op.Less(seated, 0), [1, 2]), -np.inf, scores)
    mixed = op.MatMul(op.Softmax(scores, axis=-1), op.Transpose(value, perm=[0, 2, 1, 3]))
    by_seat = op.Flatten(op.Transpose(mixed, perm=[0, 2, 1, 3]), axis=2)
    return op.Gather(by_seat, op.shared(_seats, merge, side))


def _windows_along(main: MainScope, axis: int, side: int) -> Value:
    return main.Div(main.Add(main.dim(main.inputs["image_grid_thw"], axis), side - 1), side)


def _seated_patches(main: MainScope, merge: int, side: int) -> Value:
    """Return the patch in each seat of each window, or -1 for an empty seat, as [windows, side * side]."""
    height, width = (main.dim(main.inputs["image_grid_thw"], axis) for axis in (2, 3))
    down, across = (main.once(_windows_along, axis, side) for axis in (2, 3))
    window, seat = main.Unsqueeze(main.count(main.Mul(down, across)), [1]), np.arange(side**2)
    row = main.Add(main.Mul(main.Div(window, across), side), seat // side)
    column = main.Add(main.Mul(main.Mod(window, across), side), seat % side)
    token = main.Add(main.Mul(main.Div(row, merge), main.Div(width, merge)), main.Div(column, merge))
    inner = main.Add(main.Mul(main.Mod(row, merge), merge), main.Mod(column, merge))
    patch = main.Add(main.Mul(token, merge**2), inner)
    return main.Where(main.Less(row, height), main.Where(main.Less(column, width), patch, -1), -1)


def _seats(main: MainScope, merge: int, side: int) -> Value:
    """Return each patch's seat, counted through all the windows, as [patches]."""
    row, column = _rows_and_columns(main, main.inputs["image_grid_thw"], merge)
    above = main.Mul(main.Div(row, side), main.once(_windows_along, 3, side))
    window = main.Add(above, main.Div(column, side))
    seat = main.Add(main.Mul(main.Mod(row, side), side), main.Mod(column, side))
    return main.Squeeze(main.Add(main.Mul(window, side**2), seat), [1])
