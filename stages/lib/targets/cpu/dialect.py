"""Lowers kernel ops to ONNX Runtime's native kernels, and to the portable ones where it has none."""

from functools import partial

from stages.lib.ir.scope import Dialect
from stages.lib.targets.cpu.native import attention, delta_net, experts, linear, rotary
from stages.lib.targets.shared.contrib import norms, stateless
from stages.lib.targets.shared.kernels import PORTABLE, indexer, tokens

DIALECT = Dialect(
    kernels=PORTABLE
    | {
        "AddRmsNorm": norms.add_rms_norm,
        "Angles": rotary.angles,
        "Attention": attention.attention,
        "ChunkedAttention": attention.chunked_attention,
        "DeltaRule": delta_net.delta_rule,
        "Embedding": linear.embedding,
        "Experts": experts.experts,
        "Gelu": stateless.gelu,
        "IndexKeys": partial(indexer.index_keys, reach=attention.reach),
        "LastToken": tokens.last_tokens,
        "Linear": linear.linear,
        "LinearAttention": delta_net.linear_attention,
        "PatchAttention": stateless.patch_attention,
        "PlainExperts": experts.plain_experts,
        "RmsNorm": norms.rms_norm,
        "Rotate": stateless.rotate,
        "SparseAttention": attention.sparse_attention,
        "Sum": stateless.total,
    },
    holds=linear.holds,
    fusions=[norms.fuse_residuals],
    opset=23,  # The first with RMSNormalization.
)
