"""Experts as ONNX Runtime's MoE and QMoE, which read only the weights of the experts that were chosen."""

from dataclasses import replace
from typing import Any

from onnx_ir import Value

from stages.lib.ir.scope import MainScope, Scope
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.ir.weights import Weight
from stages.lib.quantize.blocks import Blocks
from stages.lib.targets.cpu.native import CONTRIB, INT8_ACTIVATIONS

_LEAST_ROUTING_WEIGHT = 1e-30
_NEVER = -1e4
_STEEP = 1e6
"""With this slope, x * sigmoid(slope * x) lies within 3e-7 of relu(x)."""


def experts(
    op: Scope,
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
    doubled: bool = False,
) -> Value:
    if not interleaved:
        gate_up, gate_up_bias = replace(gate_up, shuffle=2), gate_up_bias and replace(gate_up_bias, shuffle=2)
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
    scheme = op.scheme(gate_up, down)
    weights = Weight(gate_up, scheme, doubled=doubled), Weight(down, scheme)
    if isinstance(scheme, Blocks):
        first, second = map(op.parts, weights)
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
        inward, outward = map(op.floats, weights)
        mixed = op.MoE(x, logits, inward, gate_up_bias, outward, down_bias, domain=CONTRIB, **settings)
    return op.Mul(mixed, op.ReduceSum(routing_weights, [1]))


def plain_experts(
    op: Scope, x: Value, chosen: Value, routing_weights: Value, up: WeightSpec, down: WeightSpec, *, k: int
) -> Value:
    """The operators have no squared ReLU. It is a SwiGLU with a steep sigmoid, whose gate is a copy of up."""
    settings: dict[str, Any] = {"interleaved": 1, "alpha": _STEEP, "beta": 0.0, "limit": 0.0}
    return experts(op, x, chosen, routing_weights, up, down, k=k, doubled=True, **settings)


def _no_expert_chosen(main: MainScope, count: int) -> Value:
    """Return router logits [tokens, experts] that give every expert a routing weight of zero."""
    tokens = main.Unsqueeze(main.Size(main.inputs["input_ids"]), [0])
    return main.Expand(_NEVER, main.Concat(tokens, [count], axis=0))
