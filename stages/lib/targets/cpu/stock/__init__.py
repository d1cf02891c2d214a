"""The stock dialect lowers to ONNX Runtime's own operators, and to the portable forms where it has none."""

from functools import partial

from stages.lib.ir.scope import Dialect
from stages.lib.targets.cpu.stock import attention, products, recurrences, rotary
from stages.lib.targets.shared.contrib import norms, stateless
from stages.lib.targets.shared.kernels import PORTABLE, indexer, tokens

DIALECT = Dialect(
    kernels=PORTABLE
    | {
        "AddRmsNorm": norms.add_rms_norm,
        "Angles": rotary.angles,
        "Attention": attention.attention,
        "ChunkedAttention": attention.chunked_attention,
        "DeltaRule": recurrences.delta_rule,
        "Embedding": products.embedding,
        "Experts": products.experts,
        "Gelu": stateless.gelu,
        "IndexKeys": partial(indexer.index_keys, reach=attention.reach),
        "LastToken": tokens.last_tokens,
        "Linear": products.linear,
        "LinearAttention": recurrences.linear_attention,
        "LookaheadAttention": attention.lookahead_attention,
        "PatchAttention": stateless.patch_attention,
        "PlainExperts": partial(products.experts, **products.SQUARED_RELU),
        "RmsNorm": norms.rms_norm,
        "Rotate": stateless.rotate,
        "SparseAttention": attention.sparse_attention,
        "Sum": stateless.total,
    },
    holds=products.holds,
    fusions=[norms.fuse_residuals],
    opset=23,  # The first with RMSNormalization.
)
