"""Traces the two parts of Llama 4 that go through none of transformers' interfaces."""

from typing import Any

import torch
from torch import Tensor

from stages.lib.tracing.patches.experts import gated_experts
from stages.lib.tracing.tracer import Tracer


def moe(module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Run only the chosen experts, where transformers runs all. A routing weight scales an expert's input."""
    tokens, mlps = hidden_states.flatten(0, 1), module.experts
    logits = torch.nn.functional.linear(tokens, module.router.weight)
    best, chosen = logits.topk(module.top_k)
    result = module.shared_expert(tokens)
    for weight, expert in zip(best.sigmoid().split(1, 1), chosen.split(1, 1), strict=True):
        result = result + gated_experts(
            *(mlps, tokens * weight, expert, torch.ones_like(weight)),
            gate=lambda packed: mlps.act_fn(packed.chunk(2, -1)[0]) * packed.chunk(2, -1)[1],
            transposed=True,
        )
    return result, logits


def attention_by_position(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the module's own forward, but with a temperature that follows the positions in the sequence.

    The module would count them from the start of the chunk.
    """
    if module.use_rope or not module.attn_temperature_tuning:
        return type(module).forward(module, *args, **kwargs)

    def sharpen(_projection: Any, _inputs: Any, queries: Tensor) -> Tensor:
        tracer = Tracer.current()
        positions = tracer.tensor(tracer.kernel("Positions"), queries.shape[:2], torch.int64)
        # The division is of integers, since fp16 cannot hold a position.
        steps = (positions + 1).div(module.floor_scale, rounding_mode="trunc")
        return queries * (steps.float().log1p() * module.attn_scale + 1)[..., None]

    module.attn_temperature_tuning = False
    try:
        with module.q_proj.register_forward_hook(sharpen):
            return type(module).forward(module, *args, **kwargs)
    finally:
        module.attn_temperature_tuning = True
