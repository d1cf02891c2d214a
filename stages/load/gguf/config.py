"""Makes transformers' config of a GGUF file's metadata.

A key may change what the model computes. So each of the architecture's keys is applied, known to change
nothing, or refused by name.
"""

import math
from typing import Any, TypeVar

import numpy as np

from stages.lib.models.checkpoints.stored import ReadInto
from stages.load.gguf.header import Header

T = TypeVar("T")

ROPE_FACTORS = "rope_freqs.weight"
"""The tensor by which Llama 3 divides its rotary frequencies."""

_ARCHITECTURES = {
    "llama": ("llama", "LlamaForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen2moe": ("qwen2_moe", "Qwen2MoeForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "qwen3moe": ("qwen3_moe", "Qwen3MoeForCausalLM"),
    "qwen35": ("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen35moe": ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
}
"""transformers' model type and class for each of llama.cpp's architectures."""
_HARMLESS = (
    # The tensors' shapes give these.
    "vocab_size",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    # These say how the model was made.
    "tensor_data_layout",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
)
_NEUTRAL = {
    "attention.causal": True,
    "expert_gating_func": 1,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
"""The value with which each of these keys changes nothing. For any other key, that is zero."""
_ROTATED_WEIGHTS = "prism."
_MOST_LAYERS = 2048


class _Keys:
    """The keys of a file's architecture, with a record of those that have been applied."""

    def __init__(self, header: Header, architecture: str) -> None:
        self.header, self._prefix = header, f"{architecture}."
        self._applied = set(_HARMLESS)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        self._applied.add(key)
        return self.header.get(self._prefix + key, kind, default)

    def count(self, key: str, default: int | None = None) -> int:
        if (value := self.get(key, int, default)) < 1:
            raise self.header.damaged(f"its {self._prefix}{key} is {value}")
        return value

    def expect(self, key: str, value: int) -> None:
        if (given := self.get(key, int, value)) != value:
            raise self.header.unsupported(f"{self._prefix}{key}={given}, and not {value}")

    def refuse_others(self) -> None:
        for name, value in self.header.metadata.items():
            key = name.removeprefix(self._prefix)
            is_left = key != name and key not in self._applied and value != _NEUTRAL.get(key, 0)
            if is_left or name.startswith(_ROTATED_WEIGHTS):
                raise self.header.unsupported(f"the setting {name!r:.100} with the value {value!r:.60}")


def read_config(header: Header, read_into: ReadInto) -> dict[str, Any]:
    """Return the fields of config.json."""
    if (kind := header.get("general.type", str, "model")) != "model":
        raise header.unsupported(f"the type {kind!r:.60}", "Give the language model's own file.")
    if (architecture := header.get("general.architecture", str)) not in _ARCHITECTURES:
        advice = f"Those that are: {', '.join(_ARCHITECTURES)}. For others, use the original checkpoint."
        raise header.unsupported(f"the architecture {architecture!r:.60}", advice)
    keys, (model_type, class_name) = _Keys(header, architecture), _ARCHITECTURES[architecture]
    is_hybrid, is_mixture = architecture.startswith("qwen35"), architecture.endswith("moe")
    hidden, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_dim = keys.count("attention.key_length", hidden // heads)
    keys.expect("attention.value_length", head_dim)
    config: dict[str, Any] = {
        "model_type": model_type,
        "architectures": [class_name],
        "num_hidden_layers": keys.count("block_count"),
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "max_position_embeddings": keys.count("context_length"),
        "rope_parameters": {"rope_theta": keys.get("rope.freq_base", float, 10000.0), **_rope_scaling(keys)},
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if is_mixture:
        config |= {"num_experts": keys.count("expert_count")}
        config |= {"num_experts_per_tok": keys.count("expert_used_count")}
        config["norm_topk_prob"] = architecture != "qwen2moe"  # No key says so. This is what llama.cpp does.
    if is_hybrid:
        config |= _hybrid(keys, config)
    else:
        keys.expect("rope.dimension_count", head_dim)
    keys.refuse_others()
    if factors := header.tensors.get(ROPE_FACTORS):
        if factors.shape != (head_dim // 2,):
            raise header.damaged(f"its {ROPE_FACTORS} has the shape {list(factors.shape)}")
        rope = config["rope_parameters"]
        rope |= _llama3_scaling(header, factors.read(read_into), rope)
    return config | _from_tensors(header, architecture)


def _from_tensors(header: Header, architecture: str) -> dict[str, Any]:
    """Return the settings that older files give only by the tensors that they hold."""

    def length(name: str, axis: int) -> int:
        if (tensor := header.tensors.get(f"{name}.weight")) is None:
            raise header.damaged(f"it lacks the tensor {name}.weight")
        return tensor.shape[axis]

    config = {"vocab_size": length("token_embd", 0)}
    if not architecture.endswith("moe"):
        config["intermediate_size"] = length("blk.0.ffn_down", -1)
    else:
        config["moe_intermediate_size"] = length("blk.0.ffn_down_exps", -1)
        if architecture != "qwen3moe":
            config["shared_expert_intermediate_size"] = length("blk.0.ffn_down_shexp", -1)
    for setting, module in {"attention_bias": "attn_output", "mlp_bias": "ffn_down"}.items():
        if f"blk.0.{module}.bias" in header.tensors:
            config[setting] = True
    return config


def _hybrid(keys: _Keys, config: dict[str, Any]) -> dict[str, Any]:
    """Return Qwen3.5's own settings. The file counts the draft head's layer among the model's."""
    head_layers, interval = keys.get("nextn_predict_layers", int, 0), keys.count("full_attention_interval", 4)
    layers = config["num_hidden_layers"] - head_layers
    key_heads, value_heads = keys.count("ssm.group_count"), keys.count("ssm.time_step_rank")
    if not 0 < layers <= _MOST_LAYERS or value_heads % key_heads:
        raise keys.header.damaged(f"it has {layers} layers, {key_heads} key and {value_heads} value heads")
    usual = [bool((layer + 1) % interval) for layer in range(layers)]
    recurrent = keys.get("attention.recurrent_layers", list[bool], usual)[:layers]
    rope = {
        "partial_rotary_factor": keys.count("rope.dimension_count") / config["head_dim"],
        "mrope_section": keys.get("rope.dimension_sections", list[int])[:3],
        "mrope_interleaved": True,
    }
    return {
        "num_hidden_layers": layers,
        "mtp_num_hidden_layers": head_layers,
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": keys.count("ssm.inner_size") // value_heads,
        "rope_parameters": config["rope_parameters"] | rope,
    }


def _rope_scaling(keys: _Keys) -> dict[str, Any]:
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 1.0)) or 1.0
    if kind == "none" or (kind == "linear" and factor == 1):
        return {"rope_type": "default"}
    if kind == "linear":
        return {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        raise keys.header.unsupported(f"RoPE scaling of the type {kind!r:.60}")
    # yarn_attn_factor is not applied, and so is refused. The converter writes it for either of two settings,
    # of which transformers applies one and ignores the other.
    original = keys.count("rope.scaling.original_context_length", keys.count("context_length"))
    return {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": float(keys.get("rope.scaling.yarn_beta_fast", float, 32.0)),
        "beta_slow": float(keys.get("rope.scaling.yarn_beta_slow", float, 1.0)),
        "truncate": keys.get("rope.scaling.yarn_truncate", bool, True),
    }


def _llama3_scaling(header: Header, factors: np.ndarray, rope: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of Llama 3's scaling that give these factors, since transformers takes no table."""
    factor, low, high = round(float(factors.max()), 4), 1.0, 4.0
    if (factors == 1).all():
        return {}
    if rope["rope_type"] == "default" and rope["rope_theta"] > 0 and 1 < factor < math.inf:
        wavelengths = 2 * math.pi * rope["rope_theta"] ** (np.arange(len(factors)) / len(factors))
        for original in (1 << power for power in range(24)):
            unscaled = ((original / wavelengths - low) / (high - low)).clip(0, 1)
            if np.allclose(1 / ((1 - unscaled) / factor + unscaled), factors, rtol=1e-4):
                return {
                    "rope_type": "llama3",
                    "factor": factor,
                    "low_freq_factor": low,
                    "high_freq_factor": high,
                    "original_max_position_embeddings": original,
                }
    raise header.unsupported(f"other factors in {ROPE_FACTORS} than those of Llama 3's scaling")
