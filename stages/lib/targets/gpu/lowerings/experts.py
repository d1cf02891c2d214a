"""Lowers a mixture of experts to two ordinary products, by laying its experts side by side as one wide MLP.

A decode step gathers the chosen experts' weights, still quantised, into such an MLP. The further tokens of a
chunk go through all the experts, with a routing weight of zero for those that they did not choose.

The provider's own QMoE is not used. docs/gpu.md lists where it is wrong.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.scope import MainScope, Scope
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.ir.weights import Weight
from stages.lib.quantize.blocks import Blocks
from stages.lib.quantize.schemes import Scheme
from stages.lib.targets.gpu.lowerings.products import multiply, operands, pieces
from stages.lib.targets.shared.contrib import CONTRIB

Activation = Callable[[Value], Value]
"""Takes the first product as [tokens, experts, width], and gives [tokens, experts, inner]."""


@dataclass(frozen=True)
class _Joined:
    """Holds the matrices of several experts, joined along their rows (axis 0) or their columns (axis 1)."""

    tensors: Sequence[Value]
    lengths: Sequence[int]
    """How much of that axis one expert takes in each tensor."""
    axis: int
    scheme: Scheme
    shape: tuple[int, int]
    """The shape of one expert's matrix."""
    count: int

    def take(self, op: Scope, which: Value, count: int) -> "_Joined":
        """Return only the `count` experts that `which` names."""
        runs = {
            length: op.Reshape(op.Gather(op.shared(_runs, self.count, length), which), [-1])
            for length in dict.fromkeys(self.lengths)
        }
        pairs = zip(self.tensors, self.lengths, strict=True)
        return replace(self, tensors=[op.Gather(x, runs[n], axis=self.axis) for x, n in pairs], count=count)

    def multiply(self, op: Scope, x: Value) -> Value:
        rows, columns = self.shape
        shape = (rows, columns * self.count) if self.axis else (rows * self.count, columns)
        return multiply(op, x, self.tensors, self.scheme, shape)


@dataclass(frozen=True)
class _Mlps:
    """Holds several experts as one MLP. Each bias is [experts, width], if there are any."""

    up: _Joined
    down: _Joined
    biases: Sequence[Value]
    activate: Activation

    def take(self, op: Scope, which: Value, count: int) -> "_Mlps":
        up, down = (each.take(op, which, count) for each in (self.up, self.down))
        return _Mlps(up, down, [op.Gather(bias, which) for bias in self.biases], self.activate)

    def mix(self, op: Scope, x: Value, routing: Value) -> Value:
        """Sum the experts' results for `x` [tokens, hidden], weighted by `routing` [tokens, experts]."""
        count, (width, _), (_, inner) = self.up.count, self.up.shape, self.down.shape
        wide = op.Reshape(self.up.multiply(op, x), [-1, count, width])
        active = self.activate(op.Add(wide, self.biases[0]) if self.biases else wide)
        weighted = op.Reshape(op.Mul(active, op.Unsqueeze(routing, [2])), [-1, count * inner])
        result = self.down.multiply(op, weighted)
        return op.Add(result, op.MatMul(routing, self.biases[1])) if self.biases else result


def experts(
    op: Scope,
    x: Value,
    chosen: Value,
    routing_weights: Value,
    *weights: WeightSpec,
    k: int,
    interleaved: int,
    alpha: float,
    beta: float,
    limit: float,
) -> Value:
    """Mix gated MLPs. `weights` are gate and up joined, down, and perhaps a bias for each of the two."""
    inner = weights[1].shape[2]

    def activate(both: Value) -> Value:
        shape, axis = ([-1, inner, 2], 2) if interleaved else ([-1, 2, inner], 1)
        gate, up = op.Split(op.Reshape(both, shape), axis=axis, num_outputs=2, outputs=2)
        if limit:
            gate, up = op.Clip(gate, None, limit), op.Clip(up, -limit, limit)
        opened = op.Mul(op.QuickGelu(gate, domain=CONTRIB, alpha=alpha), op.Add(up, beta) if beta else up)
        return op.Reshape(opened, op.Concat([-1], op.dim(both, 1), [inner], axis=0))

    return _mixture(op, x, chosen, routing_weights, weights, k, activate)


def plain_experts(
    op: Scope, x: Value, chosen: Value, routing_weights: Value, up: WeightSpec, down: WeightSpec, *, k: int
) -> Value:
    def activate(wide: Value) -> Value:
        return op.Mul(op.Relu(wide), wide)

    return _mixture(op, x, chosen, routing_weights, (up, down), k, activate)


def _mixture(
    op: Scope,
    x: Value,
    chosen: Value,
    routing_weights: Value,
    specs: Sequence[WeightSpec],
    k: int,
    activate: Activation,
) -> Value:
    """Sum the results of each group of experts whose weights fit one buffer."""
    up, down, *biases = specs
    scheme, rows = op.scheme(up, down), op.options.forms.rows or 1
    chosen, results = op.Cast(chosen, to=ir.DataType.FLOAT), []
    for piece in pieces(Weight(up, scheme)):
        mlps = _Mlps(
            _by_rows(op, piece),
            _by_columns(op, replace(piece, spec=down)),
            [op.floats(replace(op.weight(bias), span=piece.span)) for bias in biases],
            activate,
        )
        tokens = x, op.Sub(chosen, float(piece.rows.start)) if piece.span else chosen, routing_weights
        if rows * k >= len(piece.rows):
            results.append(_through_all(op, mlps, *tokens))
            continue
        # In a decode step the rest is empty, so nothing is dispatched for it.
        first, choices, weights = (op.Gather(each, op.shared(_first_tokens, rows)) for each in tokens)
        step = _through_chosen(op, mlps, first, choices, weights, rows, k, is_partial=bool(piece.span))
        rest = _through_all(op, mlps, *(op.cut(each, 0, rows) for each in tokens))
        both = op.Concat(step, rest, axis=0)
        results.append(both if rows == 1 else op.Slice(both, [0], op.dim(x, 0)))
    return reduce(op.Add, results)


def _through_all(op: Scope, mlps: _Mlps, x: Value, chosen: Value, weights: Value) -> Value:
    count = mlps.up.count
    is_chosen = op.Equal(op.Unsqueeze(chosen, [2]), np.arange(count, dtype=np.float32))
    routing = op.MatMul(op.Unsqueeze(weights, [1]), op.to_float(is_chosen))
    return mlps.mix(op, x, op.Reshape(routing, [-1, count]))


def _through_chosen(
    op: Scope, mlps: _Mlps, x: Value, chosen: Value, weights: Value, rows: int, k: int, *, is_partial: bool
) -> Value:
    """Run exactly `rows` tokens. If `mlps` is only part of the mixture, some choices lie outside it."""
    if is_partial:
        inside = op.Clip(chosen, 0.0, float(mlps.up.count - 1))
        chosen, weights = inside, op.Where(op.Equal(inside, chosen), weights, 0.0)
    which = op.Cast(op.Reshape(chosen, [-1]), to=ir.DataType.INT32)
    own_choices = np.eye(rows, dtype=np.float32).repeat(k, axis=1)
    routing = weights if rows == 1 else op.Mul(op.Reshape(weights, [1, -1]), own_choices)
    return mlps.take(op, which, rows * k).mix(op, x, routing)


def _by_rows(op: Scope, stack: Weight) -> _Joined:
    (count, rows, columns), tensors = stack.shape, operands(op, stack)
    return _Joined(tensors, [rows] * len(tensors), 0, stack.scheme, (rows, columns), count)


def _by_columns(op: Scope, stack: Weight) -> _Joined:
    """Join the experts along their columns. ONNX Runtime does the transposing once, as it loads them."""
    (count, rows, columns), scheme = stack.shape, stack.scheme
    tensors, shapes = list(op.parts(stack)), [[columns]]
    if isinstance(scheme, Blocks):
        if scheme.zero_points and scheme.bits == 4 and columns // scheme.size % 2:
            tensors[1:] = _for_halved_blocks(op, *tensors[1:], blocks=columns // scheme.size)
            scheme = replace(scheme, size=scheme.size // 2)
        blocks = columns // scheme.size
        shapes = [[blocks, scheme.size * scheme.bits // 8], [blocks], [blocks * scheme.bits // 8]]
    shapes = shapes[: len(tensors)]
    joined = [
        op.Reshape(op.Transpose(tensor, perm=[1, 0, 2]), [rows, count * length, *rest])
        for tensor, (length, *rest) in zip(tensors, shapes, strict=True)
    ]
    return _Joined(joined, [shape[0] for shape in shapes], 1, scheme, (rows, columns), count)


def _for_halved_blocks(op: Scope, scales: Value, zero_points: Value, *, blocks: int) -> list[Value]:
    """Repeat each scale and 4-bit zero point, so that an expert's zero points end on a whole byte."""
    halves = np.arange(2 * blocks) // 2
    pairs = op.Gather(op.to_int(zero_points), np.arange(blocks) // 2, axis=2)
    own = op.Mod(op.Div(pairs, 16 ** (np.arange(blocks) % 2)), 16)
    return [op.Gather(scales, halves, axis=2), op.Cast(op.Mul(own, 0x11), to=ir.DataType.UINT8)]


def _runs(main: MainScope, count: int, length: int) -> Value:
    """Return the indices that each of `count` experts takes along an axis, as [count, length]."""
    return main.Reshape(main.Range(*np.array([0, count * length, 1], np.int32)), [count, length])


def _first_tokens(main: MainScope, rows: int) -> Value:
    """Return the indices of a chunk's first `rows` tokens. A shorter chunk repeats its last."""
    if rows == 1:
        return main.value([0])
    last = main.Sub(main.Size(main.inputs["input_ids"]), 1)
    # A Range of sizes is made on the device, where a constant one would make this arithmetic on shapes.
    return main.Sub(last, main.Max(main.Range(last, main.Sub(last, rows), -1), 0))
