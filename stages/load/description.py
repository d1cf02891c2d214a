"""The facts about a model that later stages and estimates need, from its config and its empty modules."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from stages.lib.models.architecture import decoder_layers, first_position
from stages.lib.models.facts import LayerLayout, LayerSizes, ModelFacts, Sizes, VisionFacts
from stages.lib.models.rope import original_context, rope_settings

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_WINDOW_KEYS = ("sliding_window", "window_size", "attention_chunk_size", "indexer_budget", "index_topk")
_RECURRENT_SIZES = (
    ("num_v_heads", "num_heads"),
    ("head_k_dim", "ssm_state_size"),
    ("head_v_dim", "head_dim"),
)
"""What a delta net and a Mamba-2 layer call their heads, and the widths of their keys and values."""
_TOWER_HEADS = ("num_heads", "num_attention_heads")
_WITHOUT_KV = ("linear_attention", "mamba", "conv", "moe", "mlp")


def model_facts(
    model: PreTrainedModel,
    architectures: Any,
    vision: VisionFacts | None,
    notes: tuple[str, ...],
) -> ModelFacts:
    """Gather the facts about a model. `architectures` is that field of its published config."""
    config, text = model.config, model.config.get_text_config()
    layers = _layer_configs(text)
    max_context, reason = _context_limit(text)
    experts = max((_first(layer, _EXPERT_COUNTS) for layer in layers), default=0)
    each = tuple(_layer_sizes(model, layers, experts))
    return ModelFacts(
        architecture=_architecture(architectures, type(model).__name__),
        family=re.sub(r"(For[A-Z]\w+|LMHeadModel)$", "", type(model).__name__),
        model_type=config.model_type,
        layers=len(layers) or len(decoder_layers(model)),
        vocab_size=text.vocab_size,
        max_context=max_context and max_context - first_position(model),
        context_limit_reason=reason,
        sliding_window=max((_first(layer, ("sliding_window",)) for layer in layers), default=0) or None,
        experts=experts,
        stop_token_ids=(),
        sizes=_sizes(model, each, vision is not None),
        vision=vision,
        notes=notes,
        layout=_layout(model, layers, each, experts),
        layer_sizes=each,
        original_context=original_context(text),
        windows=tuple(sorted({_first(layer, (key,)) for layer in layers for key in _WINDOW_KEYS} - {0})),
    )


def tower_names(model: PreTrainedModel) -> set[str]:
    """Return the names of the tensors that text alone never reaches: towers and their projectors."""
    text = model.config.get_text_config()
    if text is model.config:
        return set()
    language = tuple(
        f"{name}."
        for name, module in model.named_modules()
        if module is model.get_output_embeddings() or (name and getattr(module, "config", None) is text)
    )
    return {name for name in model.state_dict() if not name.startswith(language)}


def _architecture(architectures: Any, default: str) -> str:
    """Return the checkpoint's name for its class if that is a plain one, since it will name a folder."""
    match architectures:
        case [str(name), *_] if re.fullmatch(r"[A-Z]\w{0,99}", name, re.ASCII):
            return name
    return default


def _layer_configs(text: PreTrainedConfig) -> list[PreTrainedConfig]:
    if text.is_heterogeneous:
        return list(text.per_layer_config)
    return [text] * _first(text, ("num_hidden_layers",))


def _first(config: Any, keys: tuple[str, ...]) -> int:
    """Return the first of these settings that is a positive count, or 0 if none is."""
    values = (getattr(config, key, None) for key in keys)
    return next((value for value in values if isinstance(value, int) and value > 0), 0)


def _context_limit(text: PreTrainedConfig) -> tuple[int | None, str]:
    """Return the longest context that the model supports, and a phrase that says why."""
    limit = _first(text, _CONTEXT_KEYS) or None
    reason = "the context length in its config"
    for settings in rope_settings(text):
        original: Any = settings.get("original_max_position_embeddings", limit)
        if "dynamic" in settings["rope_type"]:
            return limit, "dynamic RoPE's original context, past which its frequencies change mid-sequence"
        if settings["rope_type"] == "yarn" and limit and (settings.get("factor") or 0) * original > limit:
            limit, reason = int(settings["factor"] * original), "its original context times the YaRN factor"
    return limit, reason


def _layer_sizes(
    model: PreTrainedModel, configs: list[PreTrainedConfig], experts: int
) -> Iterator[LayerSizes]:
    usual = "sliding_attention" if any(_first(config, ("sliding_window",)) for config in configs) else ""
    kinds = (getattr(model.config.get_text_config(), "layer_types", None) or [])[: len(configs)]
    for layer, config, kind in zip_longest(decoder_layers(model), configs, kinds):
        parameters = dict(layer.named_parameters()) if layer is not None else {}
        attends = config is not None and kind not in _WITHOUT_KV
        yield LayerSizes(
            parameters=sum(each.numel() for each in parameters.values()),
            expert_parameters=sum(
                p.numel() for name, p in parameters.items() if _is_routed(name, p, experts)
            ),
            kv_per_token=_kv_width(config) if attends else 0,
            recurrent_state=sum(map(_recurrent_state, layer.modules())) if layer is not None else 0,
            attention_layers=int(attends),
            window_layers=int(attends and (kind or usual) == "sliding_attention"),
        )


def _is_routed(name: str, parameter: nn.Parameter, experts: int) -> bool:
    return "experts" in name.split(".") or (parameter.ndim == 3 and len(parameter) == experts)


def _sizes(model: PreTrainedModel, layers: tuple[LayerSizes, ...], vision: bool) -> Sizes:
    tower = tower_names(model)
    counts = {name: parameter.numel() for name, parameter in model.named_parameters()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    return Sizes(
        parameters=sum(count for name, count in counts.items() if name not in tower),
        embedding=sum(parameter.numel() for parameter in embedding.parameters()),
        tied=getattr(head, "weight", None) is getattr(embedding, "weight", False),
        largest_layer=max(layer.parameters for layer in layers),
        vision_parameters=sum(count for name, count in counts.items() if vision and name in tower),
        kv_per_token=sum(layer.kv_per_token for layer in layers),
        recurrent_state=sum(layer.recurrent_state for layer in layers),
    )


def _layout(
    model: PreTrainedModel, layers: list[PreTrainedConfig], sizes: tuple[LayerSizes, ...], experts: int
) -> LayerLayout:
    def largest(*keys: str) -> int:
        return max((_first(layer, keys) for layer in layers), default=0)

    routed = [layer.expert_parameters for layer in sizes]
    widths = [hidden := largest("hidden_size")]
    for layer in decoder_layers(model):
        for name, parameter in layer.named_parameters():
            if parameter.ndim == 2 and not _is_routed(name, parameter, experts):
                widths += parameter.shape
    heads = largest("num_attention_heads")
    return LayerLayout(
        hidden=hidden,
        widest_product=max(widths),
        heads=heads,
        kv_heads=largest("num_key_value_heads") or heads,
        head_width=max(largest("qk_head_dim", "head_dim"), largest("v_head_dim")) or hidden // max(heads, 1),
        attention_layers=sum(layer.attention_layers for layer in sizes),
        window_layers=sum(layer.window_layers for layer in sizes),
        expert_parameters=sum(routed),
        expert_width=max(routed) // max(3 * hidden * experts, 1),  # An expert has three matrices.
        experts_per_token=largest(*_EXPERTS_PER_TOKEN) if experts else 0,
        vision_heads=_first(getattr(model.config, "vision_config", None), _TOWER_HEADS),
    )


def _kv_width(layer: PreTrainedConfig) -> int:
    if not (heads := _first(layer, ("num_attention_heads",))):
        return 0
    key = _first(layer, ("qk_head_dim", "head_dim")) or _first(layer, ("hidden_size",)) // heads
    value, index = (
        _first(layer, ("v_head_dim",)) or key,
        _first(layer, ("indexer_head_dim", "index_head_dim")),
    )
    return (_first(layer, ("num_key_value_heads",)) or heads) * (key + value) + index


def _recurrent_state(module: Any) -> int:
    if not hasattr(getattr(module, "conv1d", None), "weight"):
        return 0
    heads, key, value = (_first(module, names) for names in _RECURRENT_SIZES)
    return int(module.conv1d.weight.numel()) * int(module.conv1d.dilation[0]) + heads * key * value
