"""Lowers a mixture of MLPs, in any of three forms over one copy of the weights.

Each form uses each stack of weights once, and is right at any shapes. They differ in the work that they do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.scope import LayerScope
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.ir.weights import Weight
from stages.lib.quantize.blocks import Blocks

GATHERED_PRODUCT = "A product with gathered experts."
"""This is the doc string of each such MatMul, by which the host finds it."""

Scatter = Callable[[GraphBuilder, Value, Value, Value], Value]
"""Takes int32 data [1, rows, 1], indices [1, n] and updates [1, n, 1], and writes each update to its row."""
Unpacked = Callable[[GraphBuilder, Weight, Sequence[Value]], Value]
"""Takes some experts of each tensor of a quantised stack, and gives their floats as [experts, in, out]."""


@dataclass(frozen=True)
class _Stack:
    """Holds one projection of all experts."""

    tensors: Sequence[Value]
    bias: Value | None
    matrices: Callable[[Sequence[Value]], Value] = itemgetter(0)
    """Makes [experts, in, out] of some experts of each of the tensors."""

    def project(self, op: GraphBuilder, x: Value, which: Value | None) -> Value:
        def own(stack: Value) -> Value:
            return stack if which is None else op.Gather(stack, which)

        product = op.MatMul(x, self.matrices([own(tensor) for tensor in self.tensors]))
        if which is not None:
            op.nodes[-1].doc_string = GATHERED_PRODUCT
        return product if self.bias is None else op.Add(product, op.Unsqueeze(own(self.bias), [1]))


@dataclass(frozen=True)
class _Mlps:
    """Holds the stacked MLPs of all experts."""

    count: int
    hidden: int
    inward: Sequence[_Stack]
    down: _Stack
    activate: Callable[..., Value]
    """Takes the result of each of the `inward` projections."""

    def apply(self, op: GraphBuilder, x: Value, which: Value | None = None) -> Value:
        """Run each `x[i]` of [n, rows, hidden] through expert `which[i]`, or through expert i."""
        opened = self.activate(*(stack.project(op, x, which) for stack in self.inward))
        return self.down.project(op, opened, which)


def _scatter(op: GraphBuilder, data: Value, indices: Value, updates: Value) -> Value:
    return op.ScatterElements(data, op.Unsqueeze(indices, [2]), updates, axis=1)


def experts(
    op: LayerScope,
    x: Value,
    chosen: Value,
    routing_weights: Value,
    gate_up: WeightSpec,
    down: WeightSpec,
    gate_up_bias: WeightSpec | None = None,
    down_bias: WeightSpec | None = None,
    *,
    k: int,
    interleaved: int,
    alpha: float,
    beta: float,
    limit: float,
    scatter: Scatter = _scatter,
    unpacked: Unpacked | None = None,
) -> Value:
    """Mix each token's experts. `x` is [tokens, hidden]. `chosen` and `routing_weights` are [tokens, k]."""
    count, hidden, inner = down.shape

    def activate(gate: Value, up: Value) -> Value:
        if limit:
            gate, up = op.at_most(gate, limit), op.at_least(op.at_most(up, limit), -limit)
        opening = op.Sigmoid(gate if alpha == 1 else op.Mul(gate, alpha))
        return op.Mul(op.Mul(gate, opening), op.Add(up, beta) if beta else up)

    def activate_joined(both: Value) -> Value:
        if interleaved:
            return activate(*(op.Slice(both, [first], [2 * inner], [2], [2]) for first in (0, 1)))
        return activate(op.cut(both, 2, 0, inner), op.cut(both, 2, inner))

    scheme = op.scheme(gate_up, down)
    gated: Callable[..., Value]
    if isinstance(scheme, Blocks):
        inward, gated = [_stack(op, Weight(gate_up, scheme), gate_up_bias, unpacked)], activate_joined
    else:
        halves = Weight(gate_up, scheme, transposed=True, halves="interleaved" if interleaved else "joined")
        inward, gated = _gate_and_up(op, halves, gate_up_bias), activate
    mlps = _Mlps(count, hidden, inward, _stack(op, Weight(down, scheme), down_bias, unpacked), gated)
    return _mix(op, mlps, x, chosen, routing_weights, k, scatter)


def plain_experts(
    op: LayerScope,
    x: Value,
    chosen: Value,
    routing_weights: Value,
    up: WeightSpec,
    down: WeightSpec,
    *,
    k: int,
    scatter: Scatter = _scatter,
    unpacked: Unpacked | None = None,
) -> Value:
    inward, outward = (_stack(op, op.weight(stack), None, unpacked) for stack in (up, down))
    mlps = _Mlps(down.shape[0], down.shape[1], [inward], outward, lambda x: op.Mul(op.Relu(x), x))
    return _mix(op, mlps, x, chosen, routing_weights, k, scatter)


def _stack(op: LayerScope, weight: Weight, bias: WeightSpec | None, unpacked: Unpacked | None) -> _Stack:
    if unpacked and isinstance(weight.scheme, Blocks):
        return _Stack(op.parts(weight), op.value(bias), partial(unpacked, op, weight))
    return _Stack([op.floats(replace(weight, transposed=True))], op.value(bias))


def _gate_and_up(op: LayerScope, halves: Weight, bias: WeightSpec | None) -> list[_Stack]:
    rows = halves.split(np.arange(halves.spec.shape[1])[None])
    return [
        _Stack([matrix], op.Gather(bias, own[0], axis=1) if bias else None)
        for matrix, own in zip(op.float_parts(halves), rows, strict=True)
    ]


def _mix(
    op: LayerScope, mlps: _Mlps, x: Value, chosen: Value, routing_weights: Value, k: int, scatter: Scatter
) -> Value:
    form, count, weights = op.options.forms.experts, mlps.count, op.Unsqueeze(routing_weights, [1])
    if form.name == "dense":
        weights = op.MatMul(weights, op.to_float(op.Equal(op.Unsqueeze(chosen, [2]), np.arange(count))))
        results = _dense(op, mlps, x)
    elif form.name == "gathered":
        results = _gathered(op, mlps, x, chosen, k)
    else:
        results = _packed(op, mlps, x, chosen, k, form.piece, scatter)
    return op.Squeeze(op.MatMul(weights, results), [1])


def _dense(op: GraphBuilder, mlps: _Mlps, x: Value) -> Value:
    """Run every expert on every token, and return [tokens, experts, hidden]."""
    return op.Transpose(mlps.apply(op, op.Expand(op.Unsqueeze(x, [0]), [mlps.count, 1, 1])), perm=[1, 0, 2])


def _gathered(op: GraphBuilder, mlps: _Mlps, x: Value, chosen: Value, k: int) -> Value:
    """Fetch an expert's weights for each choice of it, and return [tokens, k, hidden]."""
    copies = op.Reshape(op.Expand(op.Unsqueeze(x, [1]), [1, k, 1]), [-1, 1, mlps.hidden])
    return op.Reshape(mlps.apply(op, copies, op.Reshape(chosen, [-1])), [-1, k, mlps.hidden])


def _packed(
    op: GraphBuilder, mlps: _Mlps, x: Value, chosen: Value, k: int, piece: int, scatter: Scatter
) -> Value:
    """Pack each expert's tokens into pieces, fetch its weights for each, and return [tokens, k, hidden].

    An expert leaves less than one piece unfilled. That bounds the number of pieces however the tokens are
    routed, so none is ever dropped. Unfilled rows compute on token 0, and nothing reads their results.
    """
    tokens, choices = op.dim(x, 0), op.Reshape(chosen, [1, -1])
    total, rows = op.Mul(tokens, k), op.at_most(tokens, [piece])
    pieces = op.at_most(op.Div(op.Add(total, op.Mul(op.Sub(rows, 1), mlps.count)), rows), total)
    places, owners = _place(op, choices, mlps.count, _narrow(op, rows), _narrow(op, op.count(pieces)))

    zero = ir.tensor(np.zeros(1, np.int32))
    unfilled = op.ConstantOfShape(op.Concat([1], op.Mul(pieces, rows), [1], axis=0), value=zero)
    choosers = op.Reshape(_narrow(op, op.Div(op.count(total), k)), [1, -1, 1])
    sources = op.Reshape(scatter(op, unfilled, places, choosers), op.Concat(pieces, rows, axis=0))
    results = op.Reshape(mlps.apply(op, op.Gather(x, sources), owners), [-1, mlps.hidden])
    return op.Gather(results, op.Reshape(places, [-1, k]))


def _place(op: GraphBuilder, choices: Value, count: int, rows: Value, pieces: Value) -> tuple[Value, Value]:
    """Return the packed row of each of `choices` [1, n], and the expert that owns each of the `pieces`."""

    def how_many(holds: Value) -> Value:
        return op.Einsum(_narrow(op, holds), equation="ij->i")

    so_far = op.CumSum(_narrow(op, op.Equal(choices, np.arange(count)[:, None])), 1)
    needed = how_many(op.Greater(op.cut(so_far, 1, -1), op.Mul(pieces, rows)))
    ends = op.CumSum(needed, 0)
    before_first = op.Sub(op.Mul(op.Sub(ends, needed), rows), np.int32(1))
    places = op.Add(op.Gather(before_first, choices), op.GatherElements(so_far, choices, axis=0))
    owners = how_many(op.GreaterOrEqual(op.Unsqueeze(pieces, [1]), ends))
    return places, op.at_most(owners, np.int32(count - 1))


def _narrow(op: GraphBuilder, x: Value) -> Value:
    return op.Cast(x, to=ir.DataType.INT32)
