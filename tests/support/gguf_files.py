"""Writes a checkpoint as GGUF with the `gguf` package, in the layout that llama.cpp gives it."""

import json
import re
from dataclasses import dataclass

import gguf
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from stages.load.names import bare
from tests.support.checkpoints import read_tensors

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen2_moe": gguf.MODEL_ARCH.QWEN2MOE,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
    "qwen3_5_moe_text": gguf.MODEL_ARCH.QWEN35MOE,
}
VARIED_TEXTS = [
    "The quick brown fox jumps over the lazy dog, and then it's gone. WE'LL see; they've left.",
    "def f(x):\n\tif x  >= 10:\r\n        return x**2  # twice\n\n\n",
    "In 2024,  1234567 people paid $3.50 (12%) at 10:45.",
    "Größe, naïve, résumé, and the same decomposed: re\u0301sume\u0301.",
    "你好，世界。これはテストです。한국어 문장. Привет, мир!",  # noqa: RUF001
    "नमस्ते दुनिया สวัสดีครับ مرحبا بالعالم",
    "🦙 👩\u200d🚀 \u00a0½\x00\u2028",
    "  leading and trailing  ",
    "<|im_start|>user\n<think> a</think><|im_end|>\n<s> b</s>",
    "",
]
_SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_AROUND_HEAD = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


@dataclass
class Contents:
    """What a file will hold, for a test to edit first."""

    architecture: str
    metadata: dict
    tensors: dict

    def write(self, path, kind="F32", kinds=(), **options):
        """Matrices get the type `kind`, or the one that `kinds` has for a part of their name."""
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.metadata.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, values in self.tensors.items():
            is_matrix = values.ndim > 1 and not re.search("gate_inp|conv1d", name)
            own = next(
                (own for part, own in dict(kinds).items() if part in name), kind if is_matrix else "F32"
            )
            own = gguf.GGMLQuantizationType[own]
            blocks = values if values.dtype == np.uint8 else gguf.quantize(values, own)
            writer.add_tensor(name, np.ascontiguousarray(blocks), raw_dtype=own)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def join(self, whole, *parts, axis=0):
        """Make one tensor of these in each layer that has them all."""
        for layer in range(self.metadata[f"{self.architecture}.block_count"]):
            names = [f"blk.{layer}.{part}" for part in parts]
            if all(name in self.tensors for name in names):
                self.tensors[f"blk.{layer}.{whole}"] = np.concatenate([*map(self.tensors.pop, names)], axis)


def converted(folder, pre_tokenizer="gpt-2"):
    config = AutoConfig.from_pretrained(folder).get_text_config()
    architecture = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.model_type]]
    tensors = dict(_tensors(folder, config))
    settings = _settings(config, has_head=any("nextn" in name for name in tensors))
    metadata = {f"{architecture}.{key}": value for key, value in settings.items() if value is not None}
    metadata |= {"general.name": "miniature"} | _tokenizer(folder, config.vocab_size, pre_tokenizer)
    return Contents(architecture, metadata, tensors)


def transformers_reading(path, original=None):
    """Return the model that transformers' own loader makes of a file, dequantised.

    It overlooks the widths of heads and experts in some files, so it can take the `original`'s config.
    """
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    options |= {"config": AutoConfig.from_pretrained(original)} if original else {}
    return AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, **options)


def _settings(config, has_head):
    rope = config.rope_parameters
    settings = {key: getattr(config, name, None) for key, name in _SETTINGS.items()}
    settings["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        settings["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if config.model_type == "llama":
        settings |= {"vocab_size": config.vocab_size, "rope.dimension_count": config.head_dim}
    if "qwen3_5" in config.model_type:
        settings |= {
            "block_count": config.num_hidden_layers + has_head,
            "nextn_predict_layers": int(has_head),
            "full_attention_interval": config.layer_types.index("full_attention") + 1,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            "rope.dimension_count": int(config.head_dim * rope["partial_rotary_factor"]),
            "rope.dimension_sections": [*rope["mrope_section"], 0],
        }
    return settings


def _tokenizer(folder, size, pre_tokenizer):
    document, special = json.loads((folder / "tokenizer.json").read_bytes()), gguf.SpecialVocab(folder, True)
    added = {token["id"]: token for token in document["added_tokens"]}
    known = {index: token for token, index in document["model"]["vocab"].items()}
    known |= {index: token["content"] for index, token in added.items()}
    types = dict.fromkeys(known, 1) | {index: 3 if token["special"] else 4 for index, token in added.items()}
    roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    own = {
        "model": "gpt2",
        "pre": pre_tokenizer,
        "tokens": [known.get(index, f"[PAD{index}]") for index in range(size)],
        "token_type": [types.get(index, 5) for index in range(size)],
        "merges": special.merges,
        **{f"{roles[role]}_token_id": index for role, index in special.special_token_ids.items()},
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    return metadata | {"tokenizer.chat_template": special.chat_template}


def _tensors(folder, config):
    layers = config.num_hidden_layers
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], layers + 1)
    for name, values in _with_stacked_experts(folder).items():
        if name.startswith("visual."):
            continue
        values = _in_ggml_layout(name, values, config)
        name = name.replace("mtp.layers.0", f"layers.{layers}").replace("dt_bias", "dt_proj.bias")
        if name.startswith("mtp."):
            yield f"blk.{layers}.nextn.{_AROUND_HEAD[name.split('.')[1]]}.weight", values
        else:
            prefix = "" if name.startswith("lm_head") else "model."
            yield names.get_name(prefix + name, (".weight", ".bias")), values
    if (rope := config.rope_parameters)["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        yield "rope_freqs.weight", (plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).numpy()


def _with_stacked_experts(folder):
    tensors, experts = {}, {}
    for name, tensor in read_tensors(folder).items():
        name, values = bare(name), tensor.float().numpy()
        if one := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name):
            experts.setdefault(one[1] + one[3], {})[int(one[2])] = values
        elif name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                tensors[name.replace("gate_up_proj", f"{part}_proj.weight")] = half
        else:
            tensors[name + ".weight" * name.endswith("experts.down_proj")] = values
    return tensors | {name: np.stack([each[e] for e in sorted(each)]) for name, each in experts.items()}


def _in_ggml_layout(name, values, config):
    if config.model_type == "llama" and re.search(r"\.[qk]_proj", name):
        halves = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:])
        return halves.swapaxes(1, 2).reshape(values.shape)
    if name.endswith(("shared_expert_gate.weight", "conv1d.weight")):
        values = values.squeeze()
    if "qwen3_5" not in config.model_type or "linear_attn.norm" in name:
        return values
    if "norm" in name:
        return values + 1
    if "linear_attn" not in name:
        return values
    heads, axis = config.linear_num_value_heads, int("out_proj" in name)
    length = min(values.shape[axis], heads * config.linear_value_head_dim)
    order = np.arange(values.shape[axis])  # The value heads come last.
    order[-length:] = (
        order[-length:].reshape(config.linear_num_key_heads, -1, length // heads).swapaxes(0, 1).ravel()
    )
    return (-np.exp(values) if name.endswith("A_log") else values).take(order, axis)
