"""Each kernel op in standard ONNX with static shapes, safe in fp16. A target may replace any of them.

A chunk is padded on the right with position -1. Padding changes no state.
"""

from stages.lib.ir.scope import Kernel
from stages.lib.targets.shared.kernels import (
    arithmetic,
    attention,
    convolution,
    delta_rule,
    experts,
    images,
    linear,
    rotary,
    tokens,
)

PORTABLE: dict[str, Kernel] = {
    "Angles": rotary.angles,
    "Attention": attention.attention,
    "CausalConv": convolution.causal_conv,
    "DeltaRule": delta_rule.delta_rule,
    "Embedding": linear.embedding,
    "Experts": experts.experts,
    "Gelu": arithmetic.gelu,
    "ImageRows": images.image_rows,
    "LastToken": tokens.last_token,
    "Linear": linear.linear,
    "PatchAttention": images.patch_attention,
    "PatchGrid": images.patch_grid,
    "RmsNorm": arithmetic.rms_norm,
    "Rotate": rotary.rotate,
    "Sum": arithmetic.total,
}
