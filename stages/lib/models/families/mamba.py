"""The families with Mamba-2 layers.

In their miniatures the heads, their width, the groups and the state's width all differ. A scan's chunks are
short, since transformers' own cost grows with their square.
"""

from typing import Any

from stages.lib.models.families.family import Family

_MIXER = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 16}
_FALCON_MULTIPLIERS = {
    "embedding_multiplier": 1.5,
    "lm_head_multiplier": 0.75,
    "key_multiplier": 0.8,
    "attention_in_multiplier": 1.1,
    "attention_out_multiplier": 0.9,
    "mlp_multipliers": [0.7, 1.2],
    "ssm_in_multiplier": 1.25,
    "ssm_out_multiplier": 0.6,
    "ssm_multipliers": [0.9, 1.3, 0.7, 1.1, 0.8],
}
_MINIATURES: dict[str, dict[str, Any]] = {
    "bamba": _MIXER | {"attn_layer_indices": [2]},
    "falcon_h1": _MIXER
    | _FALCON_MULTIPLIERS
    | {"num_hidden_layers": 2, "mamba_d_ssm": 192, "mamba_rms_norm": True, "mamba_norm_before_gate": False},
    "granitemoehybrid": _MIXER
    | {
        "layer_types": ["mamba", "mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
        "intermediate_size": 96,
        "embedding_multiplier": 6.0,
        "residual_multiplier": 0.7,
        "attention_multiplier": 0.125,
        "logits_scaling": 1.25,
    },
    "mamba2": {
        "num_heads": 8,
        "n_groups": 2,
        "state_size": 16,
        "chunk_size": 16,
        "time_step_limit": [0.05, 0.9],
    },
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "mlp"],
        "mamba_num_heads": 6,
        "mamba_head_dim": 32,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
    },
}

FAMILIES = {model_type: Family(miniature=fields) for model_type, fields in _MINIATURES.items()}
