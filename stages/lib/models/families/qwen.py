"""The Qwen families.

In their miniatures, sizes that a mistake could confuse all differ. Those are the hidden width, an expert's
width and its double, the number of experts, and the numbers and widths of key and value heads. A head's
width also differs from the hidden width divided by the number of heads.
"""

from typing import Any

from stages.lib.models.families.family import Family, PublishedLayout

_DECODER = {"hidden_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 160}
_HYBRID = {
    **_DECODER,
    "num_hidden_layers": 6,
    "full_attention_interval": 3,
    "head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_QWEN3_5 = {
    **_HYBRID,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 50000,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_QWEN3_5_MOE = _QWEN3_5 | _EXPERTS | _SHARED_EXPERT
_QWEN4 = _QWEN3_5 | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "hc_count": 3,
    "hc_lowrank": 64,
    "indexer_n_heads": 16,  # With few, many scores are exactly 0, and ties are broken by chance.
    "indexer_head_dim": 32,
    "indexer_kv_heads": 1,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
}
_NGRAMS = {
    "ple_layer_ids": [3],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 1000,
    "split_ngram_parts": 4,
}
_QWEN4_MOE = _QWEN4 | _NGRAMS | _EXPERTS | _SHARED_EXPERT
_QWEN3_VL = {
    **_DECODER,
    "num_hidden_layers": 4,
    "rope_theta": 50000,
    "rope_scaling": {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True},
}
_QWEN3_5_LAYOUT = PublishedLayout(
    experts="fused",
    float32=("linear_attn.A_log", "linear_attn.norm.weight"),
    draft_head=True,
    shard_name="model.safetensors-{index:05}-of-{count:05}.safetensors",
)


def _with_tower(text: dict[str, Any], deepstack: list[int], *, tied: bool) -> dict[str, Any]:
    tower = {
        "depth": 4,
        "hidden_size": 64,
        "num_heads": 2,
        "intermediate_size": 160,
        "out_hidden_size": text["hidden_size"],
        "num_position_embeddings": 64,
        "deepstack_visual_indexes": deepstack,
    }
    return {"text_config": text, "vision_config": tower, "tie_word_embeddings": tied}


FAMILIES = {
    "qwen2": Family(miniature={"rope_theta": 50000.0}),
    "qwen3": Family(miniature=_DECODER | {"rope_theta": 50000.0, "tie_word_embeddings": True}),
    "qwen3_moe": Family(miniature=_DECODER | _EXPERTS | {"rope_theta": 50000.0, "norm_topk_prob": True}),
    "qwen3_next": Family(
        layout=PublishedLayout(draft_head=True),
        miniature=_HYBRID
        | _EXPERTS
        | _SHARED_EXPERT
        | {"rope_theta": 50000.0, "partial_rotary_factor": 0.25},
    ),
    "qwen3_5_text": Family(layout=_QWEN3_5_LAYOUT, miniature=_QWEN3_5),
    "qwen3_5_moe_text": Family(layout=_QWEN3_5_LAYOUT, miniature=_QWEN3_5_MOE),
    "qwen3_5": Family(True, _QWEN3_5_LAYOUT, _with_tower(_QWEN3_5, [], tied=True), video=True),
    "qwen3_5_moe": Family(True, _QWEN3_5_LAYOUT, _with_tower(_QWEN3_5_MOE, [], tied=False), video=True),
    "qwen4_text": Family(miniature=_QWEN4),
    "qwen4_moe_text": Family(miniature=_QWEN4_MOE),
    "qwen4_exp_text": Family(miniature=_QWEN4_MOE),
    "qwen4": Family(True, PublishedLayout(), _with_tower(_QWEN4, [], tied=True)),
    "qwen4_moe": Family(True, PublishedLayout(), _with_tower(_QWEN4_MOE, [], tied=False)),
    "qwen4_exp": Family(True, PublishedLayout(), _with_tower(_QWEN4_MOE, [], tied=False)),
    "qwen3_vl": Family(True, PublishedLayout(), _with_tower(_QWEN3_VL, [0, 1, 2], tied=True), video=True),
    "qwen3_vl_moe": Family(
        True,
        PublishedLayout(experts="transposed"),
        _with_tower(_QWEN3_VL | _EXPERTS, [0, 1, 2], tied=False),
        video=True,
    ),
}
