"""Lowers a mixture of gated MLPs, in two forms over one copy of the weights."""

from dataclasses import replace

import numpy as np
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.scope import LayerScope
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.targets.shared.kernels import tokens


def experts(
    op: LayerScope,
    x: Value,
    chosen: Value,
    routing_weights: Value,
    gate_up: WeightSpec,
    down: WeightSpec,
    *biases: WeightSpec,
    k: int,
    interleaved: int,
    alpha: float,
    beta: float,
    limit: float,
) -> Value:
    """Mix each token's experts. `x` is [tokens, hidden]. `chosen` and `routing_weights` are [tokens, k]."""
    count, hidden, inner = down.shape
    matrices = [op.floats(replace(op.weight(recipe), transposed=True)) for recipe in (gate_up, down)]
    offsets = [op.Unsqueeze(bias, [1]) for bias in biases]
    routing_weights = op.Unsqueeze(routing_weights, [1])

    def mlp(op: GraphBuilder, x: Value, matrices: list[Value], offsets: list[Value]) -> Value:
        def project(x: Value, index: int) -> Value:
            product = op.MatMul(x, matrices[index])
            return op.Add(product, offsets[index]) if offsets else product

        both = project(x, 0)
        if interleaved:
            gate, up = (op.Slice(both, [first], [2 * inner], [-1], [2]) for first in (0, 1))
        else:
            gate, up = op.Split(both, [inner, inner], axis=-1, outputs=2)
        if limit:
            gate, up = op.Min(gate, limit), op.Clip(up, -limit, limit)
        opening = op.Sigmoid(gate if alpha == 1 else op.Mul(gate, alpha))
        return project(op.Mul(op.Mul(gate, opening), op.Add(up, beta) if beta else up), 1)

    def gathered(op: GraphBuilder) -> list[Value]:
        """Fetch the weights that each token chose, which suits decoding."""
        own = [[op.Gather(stack, chosen) for stack in stacks] for stacks in (matrices, offsets)]
        results = op.Reshape(mlp(op, op.Unsqueeze(x, [1, 2]), *own), [0, k, hidden])
        return [op.Squeeze(op.MatMul(routing_weights, results), [1])]

    def dense(op: GraphBuilder) -> list[Value]:
        """Run every expert on every token, and weight it by 0 where it was not chosen, for prefill."""
        is_chosen = op.to_float(op.Equal(op.Unsqueeze(chosen, [2]), np.arange(count)))
        results = op.Transpose(mlp(op, op.Unsqueeze(x, [0]), matrices, offsets), perm=[1, 0, 2])
        return [op.Squeeze(op.MatMul(op.MatMul(routing_weights, is_chosen), results), [1])]

    return op.choose(op.shared(tokens.is_one_step), gathered, dense)[0]
