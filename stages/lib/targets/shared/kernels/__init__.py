"""The portable kernels lower each kernel op to standard ONNX, with static shapes and within fp16's range.

A target may replace any of them. `stages/lib/ir/kernel_ops.py` says what each must compute.
"""

from stages.lib.ir.scope import Lowering
from stages.lib.targets.shared.kernels import (
    arithmetic,
    attention,
    convolution,
    delta_rule,
    experts,
    images,
    indexer,
    linear,
    linear_attention,
    look_back,
    ngrams,
    rotary,
    texts,
    tokens,
)

PORTABLE: dict[str, Lowering] = {
    "Angles": rotary.angles,
    "Attention": attention.attention,
    "ByLength": rotary.by_length,
    "CausalConv": convolution.causal_conv,
    "ChunkedAttention": attention.chunked_attention,
    "CountTokens": texts.count_tokens,
    "DeltaRule": delta_rule.delta_rule,
    "DropCandidates": indexer.drop_candidates,
    "Embedding": linear.embedding,
    "Experts": experts.experts,
    "Gelu": arithmetic.gelu,
    "ImageRows": images.image_rows,
    "IndexKeys": indexer.index_keys,
    "LastToken": tokens.last_token,
    "Linear": linear.linear,
    "LinearAttention": linear_attention.linear_attention,
    "LookaheadAttention": attention.lookahead_attention,
    "LookBack": look_back.look_back,
    "NGramRows": ngrams.ngram_rows,
    "PatchAttention": images.patch_attention,
    "PatchNeighbours": images.patch_neighbours,
    "PatchPositions": images.patch_positions,
    "PlainExperts": experts.plain_experts,
    "Pool": texts.pool,
    "Positions": tokens.token_positions,
    "RmsNorm": arithmetic.rms_norm,
    "Rotate": rotary.rotate,
    "SparseAttention": attention.sparse_attention,
    "Sum": arithmetic.total,
    "TextAttention": texts.text_attention,
    "WindowAttention": images.window_attention,
}
