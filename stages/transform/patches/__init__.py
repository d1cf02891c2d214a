"""Patches put kernel ops in place of transformers' code, through its interfaces or by swapping a forward."""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from stages.transform.patches.attention import attention, mask, vision_attention
from stages.transform.patches.delta_net import delta_net
from stages.transform.patches.experts import experts
from stages.transform.patches.rotary import rotary
from stages.transform.patches.short_conv import short_conv
from stages.transform.trace_graph import UntraceableError

IMPLEMENTATION = "pipeline_kernels"

_SWAPS: dict[str, Callable[..., Any]] = {
    "GatedDeltaNet": delta_net,
    "RotaryEmbedding": rotary,
    "ShortConv": short_conv,
    "VisionAttention": vision_attention,
}
"""The forward to use for a module, by how its class's name ends."""


def install(model: PreTrainedModel) -> None:
    """Make this one model object call kernel ops. Other models in the process are not affected."""
    AttentionInterface.register(IMPLEMENTATION, attention)
    AttentionMaskInterface.register(IMPLEMENTATION, mask)
    ExpertsInterface.register(IMPLEMENTATION, experts)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config._attn_implementation = IMPLEMENTATION
            module.config._experts_implementation = IMPLEMENTATION
        if hasattr(module, "create_position_ids_from_input_ids"):
            raise UntraceableError("it counts positions from its padding token's id, not from 0")
        for suffix, forward in _SWAPS.items():
            if type(module).__name__.endswith(suffix):
                module.forward = partial(forward, module)
