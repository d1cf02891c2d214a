"""Lowers rotary position embeddings."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.interface import SEQUENCE_LENGTHS
from stages.lib.ir.scope import MainScope, Scope
from stages.lib.targets.shared.kernels.tokens import last_position

_DIGITS = 3
_FEWEST_POSITIONS = 1 << 21


def angles(
    op: Scope,
    position_ids: Value,
    *,
    frequencies: Sequence[float],
    axes: Sequence[int],
    scale: float,
    positions: int,
) -> tuple[Value, Value]:
    """Return the cos and sin [batch, seq, width] of positions [axes, batch, seq].

    fp16 cannot hold an angle of thousands of radians. So a position is written as three digits. Each digit's
    cos and sin are looked up in small tables, and combined by the formulas for a sum of angles. Where the
    positions are bounded, that is done on constants, which leaves the running program one table to look in.
    """
    bound = op.options.forms.positions
    base = math.ceil((bound or max(positions, _FEWEST_POSITIONS)) ** (1 / _DIGITS))

    def by_digits(at: Value) -> Sequence[Value]:
        by_digit = []
        for unit in (base**power for power in range(_DIGITS)):
            digit = op.Mod(op.Div(at, unit), base)
            radians = np.outer(np.arange(base) * unit, frequencies)
            by_digit.append([op.Gather(_table(each, radians), digit) for each in (math.cos, math.sin)])
        cos, sin = by_digit[0]
        for c, s in by_digit[1:]:
            cos, sin = op.Sub(op.Mul(cos, c), op.Mul(sin, s)), op.Add(op.Mul(sin, c), op.Mul(cos, s))
        return cos, sin

    tables = by_digits(op.Range(0, bound, 1)) if bound else ()
    by_axis = []
    for axis in sorted(set(axes)):
        at, own_columns = op.Gather(position_ids, axis), np.equal(axes, axis) * scale
        found = [op.Gather(table, at) for table in tables] or by_digits(at)
        by_axis.append(found if np.all(own_columns == 1) else [op.Mul(each, own_columns) for each in found])
    cos, sin = (reduce(op.Add, terms) for terms in zip(*by_axis, strict=True))
    return cos, sin


def by_length(op: Scope, short: Value, long: Value, *, length: int) -> Value:
    bound = op.options.forms.positions
    if bound and bound - 1 <= length:  # No token takes the last position.
        return short
    return op.Where(op.Unsqueeze(op.Greater(op.shared(_sequence_lengths), length), [2]), long, short)


def _sequence_lengths(main: MainScope) -> Value:
    lengths = main.inputs[SEQUENCE_LENGTHS] = ir.val(SEQUENCE_LENGTHS, ir.DataType.INT64, ["batch_size", 1])
    if main.options.forms.positions is None:
        # This graph also serves contexts that are too short to need the input, so it has a default.
        lengths.const_value = ir.tensor(np.zeros((1, 1), np.int64), name=SEQUENCE_LENGTHS)
        main.initializers[SEQUENCE_LENGTHS] = lengths
        # Without it, a row is as long as this run makes it, as in transformers.
        return main.Max(lengths, main.Add(main.once(last_position), 1))
    return lengths


def _table(function: Callable[[float], float], radians: np.ndarray) -> np.ndarray:
    """Tabulate the function without NumPy's own cos and sin, whose last bit depends on the processor."""
    return np.vectorize(function)(radians)


def rotate(op: Scope, x: Value, cos: Value, sin: Value, *, heads: int, width: int, turned: int = 0) -> Value:
    """Rotate the first `turned` columns of each head, or all of them."""
    half = (turned or width) // 2
    x = op.Reshape(x, [0, 0, heads, width])
    low, high = op.cut(x, 3, 0, half), op.cut(x, 3, half, 2 * half)
    rest = [op.cut(x, 3, 2 * half)] if 2 * half < width else []
    cos, sin = (op.Unsqueeze(op.cut(table, 2, 0, half), [2]) for table in (cos, sin))
    pair = op.Sub(op.Mul(low, cos), op.Mul(high, sin)), op.Add(op.Mul(high, cos), op.Mul(low, sin))
    return op.Reshape(op.Concat(*pair, *rest, axis=3), [0, 0, heads * width])
