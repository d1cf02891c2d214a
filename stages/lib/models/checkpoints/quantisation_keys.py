"""Lists the keys that a `quantization_config` may have, so that none is passed over unread.

A quantiser announces a new layout or a transform with a new key. Reading its tensors in the old way would
give a model that runs and is wrong. So a key must be listed here, either because we apply it or because it
cannot change what the stored tensors mean. The lists follow the source of GPTQModel, AutoGPTQ, AutoAWQ,
AutoRound, compressed-tensors, ModelOpt, optimum and transformers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _Each:
    """A list of sections, or a table of them under names that the user chose."""

    keys: Keys


Keys = Mapping[str, "Keys | _Each | tuple[str, ...] | None"]
"""For each key: the keys of its section, the only values that we read, or None if any value will do."""


def _any(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split())


# Which modules are quantised, and how finely. The names, types and shapes of their tensors tell the same.
_MODULES = _any("""
    modules_to_not_convert modules_to_convert ignore ignored_layers exclude_modules targets lm_head
    block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize
    to_quant_block_names quant_block_list bits w_bit wbits group_size q_group_size sym zero_point scale_dtype
""")
# Who wrote the checkpoint, and how they searched for its values.
_HISTORY = _any("""
    meta producer provider version autoround_version quant_library model_name_or_path model_file_base_name
    dataset tokenizer pad_token_id batch_size train_bs nsamples n_samples seqlen model_seqlen iters lr
    minmax_lr amp gradient_accumulate_steps enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input
    use_quant_input low_gpu_mem_usage cache_block_outputs damp_percent damp_auto_increment true_sequential
    act_group_aware group_aware_reordering hyb_act mse gptaq foem hessian fallback smooth smoother pack_impl
""")
# Which of its own kernels another runtime should use.
_KERNELS = _any("""
    backend dequantize run_compressed use_optimized_inference use_cuda_fp16 use_exllama disable_exllama
    exllama_config max_input_length do_fuse fuse_max_seq_len modules_to_fuse is_checkpoint_fp8_serialized
""")
# How another runtime rounds activations and the cache. We leave them unrounded, which is the more exact.
_ACTIVATIONS = _any("""
    activation_scheme activation_scale_ub act_per_tensor act_bits act_data_type act_dynamic act_group_size
    act_sym static_kv_dtype static_kv_granularity static_attention_dtype static_attention_granularity
    attention_input_activations kv_cache_scheme kv_cache_quant_algo kv_cache_quantized_layers
    kv_cache_schema_version kv_cache_deployment_supported
""")
_COMMON = _any("quant_method") | _MODULES | _HISTORY | _KERNELS | _ACTIVATIONS

_INTEGERS = _COMMON | _any("format checkpoint_format desc_act static_groups is_marlin_format adapter")
_INTEGERS |= {"pack_dtype": ("int32",), "data_type": ("int", "int_sym", "int_asym")}
_FP8 = _COMMON | _any("weight_block_size weight_per_tensor fmt format checkpoint_format data_type")
_FP8 |= _any("desc_act pack_dtype")  # GPTQModel writes these for every method.
_FP8 |= {
    "weight_scale_method": ("tensor", "row", "block"),
    "weight_scale_semantics": ("inverse",),
    "scale_fmt": ("float", "ue8m0"),
    "expert_dtype": ("fp8",),
    "store_dtype": ("fp8",),
}

_ROUNDING = _any("""
    num_bits symmetric group_size block_structure dynamic actorder scale_dtype zp_dtype observer
    observer_kwargs
""")
_ROUNDING |= {
    "type": ("int", "float"),
    "strategy": ("tensor", "channel", "group", "block", "token", "tensor_group", "attn_head"),
}
_GROUPS = _Each(
    _any("targets format") | dict.fromkeys(("weights", "input_activations", "output_activations"), _ROUNDING)
)
_TRANSFORM = _any("type randomize requires_grad head_dim precision")
_TRANSFORM |= {"apply": _Each(_any("targets location inverse ignore"))}
_COMPRESSED = _COMMON | _any("format quantization_status global_compression_ratio")
_COMPRESSED |= {
    "config_groups": _GROUPS,
    "transform_config": {"config_groups": _Each(_TRANSFORM)},
    "sparsity_config": _any(
        "format targets ignore global_sparsity sparsity_structure registry_requires_subclass"
    ),
}
_MODELOPT = _COMMON | _any("quant_algo")


def _with_overrides(keys: Keys, method: str) -> Keys:
    """Add the tables in which GPTQModel and AutoRound give some modules settings of their own."""
    return {**keys, "method": (method,), "dynamic": _Each(keys), "extra_config": _Each(keys)}


KEYS: Mapping[str, Keys] = {
    "gptq": _with_overrides(_INTEGERS, "gptq"),
    "awq": _with_overrides(_INTEGERS, "awq"),
    "fp8": _with_overrides(_FP8, "fp8"),
    "fbgemm_fp8": _COMMON,
    "mxfp4": _COMMON,
    "compressed-tensors": _COMPRESSED,
    "modelopt": _MODELOPT | {"config_groups": _GROUPS, "quantized_layers": _Each(_MODELOPT)},
}
"""The keys of each `quant_method` that we read."""


def unknown_settings(section: Any, keys: Keys, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of each setting that is not listed, unless it is switched off."""
    for key, value in section.items() if isinstance(section, dict) else ():
        rule, name = keys.get(key, ()), f"{path}{key}"
        if rule is None or value is False or value in (None, [], {}):
            continue
        if isinstance(rule, tuple):
            if str(value).strip().lower() not in rule:
                yield name, value
        elif isinstance(rule, _Each) and isinstance(value, list | dict):
            for label, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from unknown_settings(inner, rule.keys, f"{name}.{label}.")
        elif isinstance(rule, Mapping) and isinstance(value, dict):
            yield from unknown_settings(value, rule, f"{name}.")
        else:
            yield name, value
