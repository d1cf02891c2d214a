"""Configs with the sizes of Qwen's published models. transformers' defaults supply the rest."""


def _text(hidden, layers, heads, kv_heads, value_heads, **more):
    return {
        "vocab_size": 248_320,
        "max_position_embeddings": 262_144,
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "mtp_num_hidden_layers": 1,
        "head_dim": 256,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        **more,
    }


def _experts(count, chosen, width):
    return {
        "num_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": width,
    }


def _with_tower(model_type, text, depth=27, hidden=1152, heads=16, intermediate=4304, *, tied=False):
    rope = text["rope_parameters"] | {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    return {
        "model_type": model_type,
        "tie_word_embeddings": tied,
        "text_config": text | {"rope_parameters": rope, "tie_word_embeddings": tied},
        "vision_config": {
            "depth": depth,
            "hidden_size": hidden,
            "num_heads": heads,
            "intermediate_size": intermediate,
            "out_hidden_size": text["hidden_size"],
        },
    }


REAL_SIZES = {
    "Qwen3.5-0.8B": _with_tower(
        "qwen3_5", _text(1024, 24, 8, 2, 16, intermediate_size=3584), 12, 768, 12, 3072, tied=True
    ),
    "Qwen3.5-35B-A3B": _with_tower("qwen3_5_moe", _text(2048, 40, 16, 2, 32, **_experts(256, 8, 512))),
    "Qwen3.5-397B-A17B": _with_tower("qwen3_5_moe", _text(4096, 60, 32, 2, 64, **_experts(512, 10, 1024))),
    "Qwen3-VL-235B-A22B": {
        "model_type": "qwen3_vl_moe",
        "text_config": {
            "vocab_size": 151_936,
            "max_position_embeddings": 262_144,
            "hidden_size": 4096,
            "num_hidden_layers": 94,
            "head_dim": 128,
            "num_attention_heads": 64,
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 1536,
        },
        "vision_config": {"out_hidden_size": 4096},
    },
    "Qwen3.8-2.4T-A95B": _text(
        8192, 92, 64, 4, 128, **_experts(512, 10, 2048), model_type="qwen3_5_moe_text"
    ),
}
