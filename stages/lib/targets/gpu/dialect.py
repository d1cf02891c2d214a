"""Lowers kernel ops to the WebGPU provider's fused operators, and to the portable kernels elsewhere."""

from stages.lib.ir.scope import Dialect
from stages.lib.targets.gpu.lowerings import attention, experts, products, recurrence
from stages.lib.targets.shared.contrib import norms, stateless
from stages.lib.targets.shared.kernels import PORTABLE, tokens

DIALECT = Dialect(
    kernels=PORTABLE
    | {
        "AddRmsNorm": norms.add_rms_norm,
        "Attention": attention.attention,
        "CausalConv": recurrence.causal_conv,
        "ChunkedAttention": attention.in_blocks(PORTABLE["ChunkedAttention"]),
        "DeltaRule": recurrence.delta_rule,
        "Embedding": products.embedding,
        "Experts": experts.experts,
        "Gelu": stateless.gelu,
        "LastToken": tokens.last_tokens,
        "Linear": products.linear,
        "LinearAttention": recurrence.linear_attention,
        "LookaheadAttention": attention.in_blocks(PORTABLE["LookaheadAttention"]),
        "PatchAttention": attention.patch_attention,
        "PlainExperts": experts.plain_experts,
        "RmsNorm": norms.rms_norm,
        "Rotate": stateless.rotate,
        "SparseAttention": attention.in_blocks(PORTABLE["SparseAttention"]),
        "Sum": stateless.total,
    },
    holds=products.holds,
    fusions=[norms.fuse_residuals],
    state_access=attention.CacheAccess(),
    opset=23,  # The first with RMSNormalization.
)
