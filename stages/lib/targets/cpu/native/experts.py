"""MoE and QMoE, which read only the weights of the experts that were chosen."""

from dataclasses import replace

from onnx_ir import Value

from stages.lib.ir.scope import MainScope, Scope
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.quantize.blocks import Blocks
from stages.lib.targets.cpu.native import CONTRIB, INT8_ACTIVATIONS

_LEAST_SHARE = 1e-30
_NEVER = -1e4


def experts(
    op: Scope,
    x: Value,
    chosen: Value,
    shares: Value,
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
) -> Value:
    if not interleaved:
        gate_up, gate_up_bias = replace(gate_up, shuffle=2), gate_up_bias and replace(gate_up_bias, shuffle=2)
    # The operators insist on routing by softmax. So the model's own router, of whatever kind, is turned into
    # logits that lead to the same experts in the same proportions.
    nowhere = op.shared(_nowhere, down.shape[0])
    logits = op.ScatterElements(nowhere, chosen, op.Log(op.Max(shares, _LEAST_SHARE)), axis=1)
    settings = {
        "k": k,
        "normalize_routing_weights": 1,
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        "activation_alpha": alpha,
        "activation_beta": beta,
        "swiglu_limit": limit or None,
    }
    if isinstance(blocks := op.weight(down).format, Blocks):
        first, second = (op.parts(op.weight(recipe)) for recipe in (gate_up, down))
        mixed = op.QMoE(
            *(x, logits, *first, gate_up_bias, *second, down_bias),
            domain=CONTRIB,
            expert_weight_bits=blocks.bits,
            block_size=blocks.size,
            accuracy_level=INT8_ACTIVATIONS,
            **settings,
        )
    else:
        mixed = op.MoE(x, logits, gate_up, gate_up_bias, down, down_bias, domain=CONTRIB, **settings)
    return op.Mul(mixed, op.ReduceSum(shares, [1]))


def _nowhere(main: MainScope, count: int) -> Value:
    """[tokens, experts]"""
    tokens = main.Unsqueeze(main.Size(main.inputs["input_ids"]), [0])
    return main.Expand(_NEVER, main.Concat(tokens, [count], axis=0))
