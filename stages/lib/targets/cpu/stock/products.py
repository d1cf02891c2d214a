"""Lowers products with constant matrices, and look-ups in them.

Matrices stay [out, in], so an embedding that is tied to the output matrix is stored once. MoE and QMoE read
only the weights of the experts that were chosen.
"""

from dataclasses import replace
from typing import Any

from onnx_ir import Value

from stages.lib.ir.scope import MainScope, Scope
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.ir.weights import Weight
from stages.lib.quantize.blocks import Blocks
from stages.lib.quantize.precision import Role
from stages.lib.targets.shared.contrib import CONTRIB

INT8_ACTIVATIONS = 4
"""The `accuracy_level` at which a quantised product uses the processor's integer dot products."""
SQUARED_RELU: dict[str, Any] = {"interleaved": 1, "doubled": True, "alpha": 1e6, "beta": 0.0, "limit": 0.0}
"""The operators have no squared ReLU. It is a SwiGLU whose gate is a copy of up, and whose sigmoid is so
steep that x * sigmoid(alpha * x) lies within 3e-7 of relu(x)."""
_LEAST_ROUTING_WEIGHT = 1e-30
_NEVER = -1e4


def holds(role: Role, blocks: Blocks) -> bool:
    """Return whether the operators take these blocks. The answer is the same for every role."""
    return blocks.size in (16, 32, 64, 128, 256)


def linear(op: Scope, x: Value, matrix: WeightSpec, bias: WeightSpec | None = None) -> Value:
    weight = op.weight(matrix)
    if not isinstance(blocks := weight.scheme, Blocks):
        product = op.FusedMatMul(x, matrix, domain=CONTRIB, transB=1)
        return product if bias is None else op.Add(product, bias)
    rows, width = matrix.shape
    values, scales, *zeros = op.parts(weight, (rows, width // blocks.size, blocks.size * blocks.bits // 8))
    return op.MatMulNBits(
        *(op.in_column_order(x, weight), values, scales, zeros[0] if zeros else None, None, bias),
        domain=CONTRIB,
        N=rows,
        K=width,
        bits=blocks.bits,
        block_size=blocks.size,
        accuracy_level=INT8_ACTIVATIONS,
    )


def embedding(op: Scope, ids: Value, table: WeightSpec) -> Value:
    weight = op.weight(table)
    if not isinstance(blocks := weight.scheme, Blocks):
        return op.Gather(table, ids)
    values, scales, *zeros = op.parts(weight)
    return op.GatherBlockQuantized(
        values, ids, scales, *zeros, domain=CONTRIB, bits=blocks.bits, block_size=blocks.size, quantize_axis=1
    )


def experts(
    op: Scope,
    x: Value,
    chosen: Value,
    routing_weights: Value,
    *matrices: Any,
    k: int,
    interleaved: int,
    alpha: float,
    beta: float,
    limit: float,
    doubled: bool = False,
) -> Value:
    stacks = expert_weights(op, *matrices, interleaved=interleaved, doubled=doubled)
    (gate_up, gate_up_bias), (down, down_bias) = stacks
    # The operators insist on routing by softmax. So the model's own router, of whatever kind, is turned into
    # logits that lead to the same experts in the same proportions.
    unchosen = op.shared(_no_expert_chosen, down.shape[0])
    logits = op.ScatterElements(
        unchosen, chosen, op.Log(op.Max(routing_weights, _LEAST_ROUTING_WEIGHT)), axis=1
    )
    settings = {
        "k": k,
        "normalize_routing_weights": 1,
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        "activation_alpha": alpha,
        "activation_beta": beta,
        "swiglu_limit": limit or None,
    }
    if isinstance(scheme := down.scheme, Blocks):
        first, second = op.parts(gate_up), op.parts(down)
        zero_points = (None, None, None, first[2], second[2]) if scheme.zero_points else ()
        mixed = op.QMoE(
            *(x, logits, *first[:2], gate_up_bias, *second[:2], down_bias, *zero_points),
            domain=CONTRIB,
            expert_weight_bits=scheme.bits,
            block_size=scheme.size,
            accuracy_level=INT8_ACTIVATIONS,
            **settings,
        )
    else:
        inward, outward = op.floats(gate_up), op.floats(down)
        mixed = op.MoE(x, logits, inward, gate_up_bias, outward, down_bias, domain=CONTRIB, **settings)
    return op.Mul(mixed, op.ReduceSum(routing_weights, [1]))


def expert_weights(
    op: Scope,
    gate_up: WeightSpec,
    down: WeightSpec,
    gate_up_bias: WeightSpec | None = None,
    down_bias: WeightSpec | None = None,
    *,
    interleaved: int,
    doubled: bool,
) -> list[tuple[Weight, WeightSpec | None]]:
    """Return the two stacks with their biases, as both dialects store them. Gates and ups take turns."""
    if not interleaved:
        gate_up, gate_up_bias = replace(gate_up, shuffle=2), gate_up_bias and replace(gate_up_bias, shuffle=2)
    scheme = op.scheme(gate_up, down)
    return [(Weight(gate_up, scheme, doubled=doubled), gate_up_bias), (Weight(down, scheme), down_bias)]


def _no_expert_chosen(main: MainScope, count: int) -> Value:
    """Return router logits [tokens, experts] that give every expert a routing weight of zero."""
    tokens = main.Unsqueeze(main.Size(main.inputs["input_ids"]), [0])
    return main.Expand(_NEVER, main.Concat(tokens, [count], axis=0))
