"""The portable kernels lower each kernel op to standard ONNX, with static shapes and within fp16's range.

A target may replace any of them. `stages/lib/ir/kernel_ops.py` says what each must compute.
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
