"""Lowers a mixture of experts so that each token goes through only those that it chose.

A chunk goes through the provider's QMoE, or MoE for float weights. These sort the tokens by expert and run
each expert once, on its weights where they lie. They read the experts' counts back to the host, which a
captured step cannot. So the tokens of a decode step go one at a time: through QMoE, which for a single token
reads nothing back, or else through a copy of the experts that the token chose.

tests/stages/lib/targets/gpu/test_provider.py pins the faults and limits of these operators.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.builder import END, GraphBuilder
from stages.lib.ir.scope import Scope
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.ir.weights import Weight
from stages.lib.quantize.blocks import Blocks
from stages.lib.quantize.schemes import FP16, Scheme
from stages.lib.targets.gpu.lowerings.products import multiply, pieces
from stages.lib.targets.shared.contrib import CONTRIB

PLAIN_BLOCK = 16
"""In blocks this short, the provider takes its plainest shader, which leaves activations as floats."""
_NO_WEIGHT = 1e-30
"""This stands for a routing weight of zero, which has no logarithm. No router gives a negative one."""
_MOST_EXPERTS = 256
"""The operators give each expert a thread of one workgroup, and every adapter offers this many."""
_MOST_IN_PLACE = 64
"""The operators rank a token's n experts by a bubble sort, with n * n / 2 barriers one after another.

With more experts than this, a decode step would wait longer for that than for a copy of the chosen ones.
"""


@dataclass(frozen=True)
class _Stack:
    """Holds one projection of several experts."""

    tensors: Sequence[Value]
    """The values, and any scales and zero points. Each has the experts on axis 0."""
    bias: Value | None
    scheme: Scheme
    shape: tuple[int, ...]
    """The experts, and the rows and columns of each."""

    def multiply(self, op: Scope, x: Value, which: Value, count: int) -> Value:
        """Multiply by a copy of the `count` experts that `which` names, joined along their rows."""
        (_, rows, columns), taken = self.shape, [op.Gather(tensor, which) for tensor in self.tensors]
        if not isinstance(self.scheme, Blocks):
            taken = [op.Reshape(*taken, [-1, columns])]
        product = multiply(op, x, taken, self.scheme, (count * rows, columns))
        if self.bias is None:
            return product
        return op.Add(
            *(op.Reshape(each, [-1, count * rows]) for each in (product, op.Gather(self.bias, which)))
        )


@dataclass(frozen=True)
class _Gated:
    """Computes gate * sigmoid(alpha * gate) * (up + beta), from the gate and up of one product."""

    interleaved: int
    alpha: float
    beta: float
    limit: float

    @property
    def attributes(self) -> Mapping[str, Any]:
        return {
            "activation_type": "swiglu",
            "swiglu_fusion": 1 if self.interleaved else 2,
            "activation_alpha": self.alpha,
            "activation_beta": self.beta,
            "swiglu_limit": self.limit or None,
        }

    def __call__(self, op: Scope, both: Value, inner: int) -> Value:
        shape, axis = ([-1, inner, 2], 2) if self.interleaved else ([-1, 2, inner], 1)
        gate, up = op.Split(op.Reshape(both, shape), axis=axis, num_outputs=2, outputs=2)
        if self.limit:
            gate, up = op.Clip(gate, None, self.limit), op.Clip(up, -self.limit, self.limit)
        opened: Value = op.QuickGelu(gate, domain=CONTRIB, alpha=self.alpha)
        return op.Mul(opened, op.Add(up, self.beta) if self.beta else up)


@dataclass(frozen=True)
class _Mlps:
    """Holds several experts. The methods take `x` [tokens, hidden], `chosen` and `weights` [tokens, k]."""

    up: _Stack
    down: _Stack
    gated: _Gated | None
    """None stands for relu(up) ** 2."""
    k: int

    def fused(self, op: Scope, x: Value, chosen: Value, weights: Value) -> Value:
        """The operators take a softmax of the best k logits, so they are given the weights' logarithms.

        QMoE can take the weights themselves, but then reads back even one token's, and replays them wrongly.
        """
        scheme, count = self.up.scheme, self.up.shape[0]
        is_chosen = op.Equal(op.Unsqueeze(chosen, [2]), np.arange(count, dtype=np.float32))
        by_expert = op.Einsum(weights, op.to_float(is_chosen), equation="tk,tke->te")
        logits = op.Log(op.Add(by_expert, _NO_WEIGHT))
        # Without a gate, `up` is the third matrix too, by whose product the ReLU is multiplied.
        stacks = self.up, self.down, *[self.up] * (not self.gated)
        settings = {"domain": CONTRIB, "k": min(self.k, count), "normalize_routing_weights": 1}
        settings |= self.gated.attributes if self.gated else {"activation_type": "relu"}
        if isinstance(scheme, Blocks):
            matrices = [tensor for each in stacks for tensor in (*each.tensors[:2], each.bias)]
            zero_points = [tensor for each in stacks for tensor in each.tensors[2:]]
            matrices += [None] * (9 - len(matrices))
            settings |= {"expert_weight_bits": scheme.bits, "block_size": scheme.size}
            mixed = op.QMoE(x, logits, *matrices, *zero_points, **settings)
        else:

            def narrow(x: Value | None) -> Any:
                return op.Cast(x, to=ir.DataType.FLOAT16) if x is not None and scheme == FP16 else x

            matrices = [tensor for each in stacks for tensor in (*each.tensors, narrow(each.bias))]
            mixed = op.to_float(op.MoE(narrow(x), narrow(logits), *matrices, **settings))
        return op.Mul(mixed, op.MatMul(weights, np.ones((self.k, 1))))

    def of_token(self, op: Scope, x: Value, chosen: Value, weights: Value) -> Value:
        """Mix the experts of one token, or of none, with no word to the host."""
        scheme, count = self.up.scheme, self.up.shape[0]
        is_in_place = isinstance(scheme, Blocks) and not scheme.zero_points and count <= _MOST_IN_PLACE
        return (self.fused if is_in_place else self._copied)(op, x, chosen, weights)

    def _copied(self, op: Scope, x: Value, chosen: Value, weights: Value) -> Value:
        """The second product pairs every activation with every expert, and only each one's own is kept."""
        (_, hidden, inner), k = self.down.shape, self.k
        which = op.Cast(op.Reshape(chosen, [-1]), to=ir.DataType.INT32)
        wide = self.up.multiply(op, x, which, k)
        active = self.gated(op, wide, inner) if self.gated else op.Mul(op.Relu(wide), wide)
        pairs = self.down.multiply(op, op.Reshape(active, [-1, inner]), which, k)
        own = op.Reshape(op.Mul(op.Unsqueeze(weights, [1]), np.eye(k)), [-1, 1, k * k])
        return op.Reshape(op.MatMul(own, op.Reshape(pairs, [-1, k * k, hidden])), [-1, hidden])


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
    return _mixture(op, x, chosen, routing_weights, weights, k, _Gated(interleaved, alpha, beta, limit))


def plain_experts(
    op: Scope, x: Value, chosen: Value, routing_weights: Value, up: WeightSpec, down: WeightSpec, *, k: int
) -> Value:
    return _mixture(op, x, chosen, routing_weights, (up, down), k, None)


def in_plain_blocks(op: GraphBuilder, scheme: Blocks, scales: Value, *zero_points: Value) -> list[Value]:
    """Repeat a stack's scales and zero points for blocks of `PLAIN_BLOCK`. That is done once, at load."""

    def repeated(x: Value, times: int) -> Value:
        return op.Reshape(op.Tile(op.Unsqueeze(x, [3]), [1, 1, 1, times]), [0, 0, -1])

    times = scheme.size // PLAIN_BLOCK
    if not zero_points or scheme.bits == 8:
        return [repeated(x, times) for x in (scales, *zero_points)]
    # Each 4-bit zero point now fills whole bytes. A row's last byte may have held only one.
    pairs = op.Mod(op.Div(op.Unsqueeze(op.to_int(*zero_points), [3]), [1, 16]), 16)
    single = op.Slice(op.Reshape(pairs, [0, 0, -1]), [0], op.dim(scales, 2), [2])
    return [
        repeated(scales, times),
        repeated(op.Cast(op.Mul(single, 0x11), to=ir.DataType.UINT8), times // 2),
    ]


def _mixture(
    op: Scope,
    x: Value,
    chosen: Value,
    routing_weights: Value,
    specs: Sequence[WeightSpec],
    k: int,
    gated: _Gated | None,
) -> Value:
    """Sum the results of each group of experts that one buffer and one workgroup hold."""
    (up, down, up_bias, down_bias, *_), forms = (*specs, None, None), op.options.forms
    assert up is not None and down is not None
    most = (forms.rows or 1) * forms.context.longest_step
    # A run is either a step or a chunk. The other part is empty, so nothing is dispatched for it.
    count = op.dim(x, 0)
    in_step = op.Mul(count, op.Sub(1, op.Min(op.Div(count, most + 1), 1)))
    given = x, op.to_float(chosen), routing_weights
    step, chunk = ([op.Slice(each, *span) for each in given] for span in (([0], in_step), (in_step, [END])))
    tokens = [step] if most == 1 else [[op.cut(each, 0, at, at + 1) for each in step] for at in range(most)]
    results = []
    for piece in pieces(Weight(up, op.scheme(up, down)), _MOST_EXPERTS):
        mlps = _Mlps(_stack(op, piece, up_bias), _stack(op, replace(piece, spec=down), down_bias), gated, k)
        singly = [mlps.of_token(op, *_within(op, piece, *token)) for token in tokens]
        results.append(op.Concat(*singly, mlps.fused(op, *_within(op, piece, *chunk)), axis=0))
    return reduce(op.Add, results)


def _within(op: Scope, piece: Weight, x: Value, chosen: Value, weights: Value) -> tuple[Value, Value, Value]:
    """Number the choices as a piece does its experts. One outside it takes any expert, with no weight."""
    if not piece.span:
        return x, chosen, weights
    own = op.Sub(chosen, float(piece.rows.start))
    inside = op.Clip(own, 0.0, float(len(piece.rows) - 1))
    return x, inside, op.Where(op.Equal(inside, own), weights, 0.0)


def _stack(op: Scope, weight: Weight, bias: WeightSpec | None) -> _Stack:
    tensors, scheme = list(op.parts(weight)), weight.scheme
    if isinstance(scheme, Blocks) and (scheme.bits, scheme.size) == (8, 32):
        # Their own shader, which Apple's GPUs always take, reads zeros for every expert but the first.
        tensors[1:], scheme = in_plain_blocks(op, scheme, *tensors[1:]), replace(scheme, size=PLAIN_BLOCK)
    own_bias = op.floats(replace(op.weight(bias), span=weight.span)) if bias else None
    return _Stack(tensors, own_bias, scheme, weight.shape)
