"""Types whose default config cannot be instantiated, or leaves out what their real checkpoints use."""

from typing import Any

from stages.lib.models.families.family import Family

_HEADS = {"head_dim": 32}
_SHORT_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
_SHARED_KEYS = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
GEMMA4 = _SHARED_KEYS | {"global_head_dim": 64}
_INKLING = {"unpadded_vocab_size": 512, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2}
_MINIATURES: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 50000.0}}
    },
    "dots1": {"n_shared_experts": 1, "first_k_dense_replace": 1},
    "gemma3n_text": _SHARED_KEYS,
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4,
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 2},
    "gpt_bigcode": {"n_positions": 4096},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "max_position_embeddings": 4096},
    "hunyuan_v1_dense": _HEADS,
    "hunyuan_v1_moe": _HEADS,
    "inkling2_loop_text": _INKLING,
    "inkling2_text": _INKLING,
    "kolibri1_1": {"index_layers": [1], "index_num_heads": 2, "index_topk": 32},
    "lfm2": _SHORT_CONVOLUTIONS,
    "lfm2_moe": _SHORT_CONVOLUTIONS,
    "longcat_flash": {"head_dim": 16, "zero_expert_num": 2},
    "ministral": _HEADS,
    "openai-gpt": {"n_positions": 512},
    "reformer": {"axial_pos_embds_dim": [64, 64]},
    "zaya": {"num_experts_per_tok": 1},
}

FAMILIES = {model_type: Family(miniature=fields) for model_type, fields in _MINIATURES.items()}
