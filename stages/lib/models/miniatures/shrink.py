"""Makes a tiny config for any model type from its defaults, by shrinking each size with a known name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from stages.errors import UnsupportedError
from stages.lib.models.config import instantiate, one_line, parse_config
from stages.lib.models.families import family_of
from stages.lib.models.miniatures.tokenizer import SPECIAL_IDS, TOKEN_FIELDS, VOCAB_SIZE

_LAYERS = 4
_MOST_PARAMETERS = 30_000_000
# Native kernels want heads in multiples of 16, and the input of every matrix in multiples of 32.
_SIZES = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input",
    16384: "max_position_embeddings n_positions max_seq_len max_target_positions",
    256: "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size",
    160: "intermediate_size n_inner ffn_dim ffn_hidden_size decoder_ffn_dim d_ff dff d_inner "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size",
    128: "hidden_size n_embd d_model embed_dim emb_dim embedding_size word_embed_proj_dim",
    96: "moe_intermediate_size expert_ffn_hidden_size",
    64: "q_lora_rank",
    32: "head_dim v_head_dim kv_lora_rank linear_value_head_dim hidden_size_per_layer_input index_head_dim",
    24: "sliding_window window_size attention_chunk_size index_topk",
    16: "qk_rope_head_dim qk_nope_head_dim linear_key_head_dim rotary_dim index_n_heads",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "linear_num_value_heads",
    2: "num_key_value_heads num_kv_heads linear_num_key_heads num_experts_per_tok moe_topk moe_k n_group",
    1: "topk_group first_k_dense_replace",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()} | dict.fromkeys(
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth"), _LAYERS
)
# These sizes are set even where their default is None. For the others, None turns a feature off.
_ALWAYS = ("num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "moe_intermediate_size")
_SETTINGS = {
    **{key: SPECIAL_IDS[name] for key, name in TOKEN_FIELDS.items()},
    "bos_token_id": SPECIAL_IDS["endoftext"],
    "is_decoder": True,
}


def miniature_config(model_type: str) -> dict[str, Any]:
    """Return the fields of a miniature's config.json."""
    if model_type not in CONFIG_MAPPING:
        parse_config({"model_type": model_type})
    try:
        fields = _shrink(CONFIG_MAPPING[model_type](), family_of(model_type).miniature)
        model = instantiate(parse_config(fields))
        if (count := model.num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it would have {count:,} parameters")
    except UnsupportedError:
        raise
    except Exception as error:  # Some config classes have no usable defaults.
        raise UnsupportedError(
            f"{model_type} has no miniature: its default config does not shrink ({one_line(error)}). "
            "Try a real checkpoint."
        ) from error
    return {"architectures": [type(model).__name__], **fields}


def _shrink(default: PreTrainedConfig, chosen: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {"model_type": default.model_type}
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(default.attribute_map.get(field.name, field.name))
        if isinstance(value, PreTrainedConfig):
            fields[name] = _shrink(value, chosen.get(name, {}))
        elif name in _SETTINGS:
            fields[name] = _SETTINGS[name]
        elif name in _SMALL and (name in _ALWAYS or (isinstance(value, int) and value > 0)):
            fields[name] = _SMALL[name]
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int) and value >= VOCAB_SIZE:
            fields[name] = SPECIAL_IDS["video_pad"]
        elif isinstance(value, list | tuple) and len(value) == getattr(default, "num_hidden_layers", None):
            fields[name] = _each_kind(list(value))
    if "kv_lora_rank" in fields:
        # Latent attention expands to every head, and its `head_dim` is the rotary part alone.
        fields["num_key_value_heads"] = fields.get("num_attention_heads")
        fields.pop("head_dim", None)
    if "num_hidden_layers" in chosen or "sliding_window_pattern" in chosen:
        fields.pop("layer_types", None)
    aliases = {default.attribute_map.get(name) for name in chosen}
    kept = {name: value for name, value in fields.items() if name not in aliases}
    shrunk = {name for name in fields if name.endswith("_config")}
    return kept | {name: value for name, value in chosen.items() if name not in shrunk}


def _each_kind(per_layer: list[Any]) -> list[Any]:
    """Return a short list in which the kinds of layer take turns."""
    kinds = [kind for index, kind in enumerate(per_layer) if kind not in per_layer[:index]]
    return (kinds * _LAYERS)[:_LAYERS]
