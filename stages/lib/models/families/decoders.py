"""Text decoders whose miniatures turn on what their real checkpoints use and their defaults do not."""

from stages.lib.models.families.family import Family, PublishedLayout

_WIDE_HEADS = {"hidden_size": 96, "head_dim": 32}
_GRANITE = {
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.125,
    "logits_scaling": 1.25,
    "tie_word_embeddings": True,
    "rope_theta": 50000.0,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_LLAMA4 = {
    "intermediate_size": 96,
    "num_experts_per_tok": 1,
    "moe_layers": [1, 3],
    "floor_scale": 20,
    "attn_scale": 0.25,
    "layer_types": ["chunked_attention", "full_attention"] * 2,
    "no_rope_layers": [1, 0] * 2,
}
_LONG_ROPE = {
    "type": "longrope",
    "short_factor": [1 + step / 8 for step in range(16)],
    "long_factor": [2.0 + step for step in range(16)],
}

FAMILIES = {
    "gemma2": Family(
        miniature=_WIDE_HEADS
        | {"query_pre_attn_scalar": 48, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 4.0}
    ),
    "gemma3_text": Family(
        miniature=_WIDE_HEADS
        | {
            "query_pre_attn_scalar": 48,
            "sliding_window_pattern": 2,
            "rope_theta": 50000.0,
            "rope_local_base_freq": 1000.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        }
    ),
    "gpt2": Family(layout=PublishedLayout(dtype="F32")),
    "gpt_oss": Family(miniature=_WIDE_HEADS | {"intermediate_size": 64, "swiglu_limit": 2.0}),
    "granite": Family(miniature=_GRANITE),
    "granitemoe": Family(miniature=_GRANITE | {"intermediate_size": 96}),
    "llama": Family(miniature=_WIDE_HEADS | {"rope_theta": 50000.0, "rope_scaling": _LLAMA3_ROPE}),
    "llama4": Family(miniature={"text_config": _LLAMA4}),
    "llama4_text": Family(miniature=_LLAMA4),
    "mistral": Family(miniature=_WIDE_HEADS | {"rope_theta": 50000.0}),
    "mixtral": Family(miniature={"intermediate_size": 96, "rope_theta": 50000.0}),
    "olmo2": Family(miniature={"rope_theta": 50000.0}),
    "phi3": Family(
        miniature={
            "max_position_embeddings": 16384,
            "original_max_position_embeddings": 128,
            "rope_theta": 50000.0,
            "rope_scaling": _LONG_ROPE,
        }
    ),
}
