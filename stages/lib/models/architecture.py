"""Builds transformers' own model for a config, without weights."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from stages.errors import UnsupportedError

ModelClass = Callable[[PreTrainedConfig], Any]
"""Gives the class of transformers whose parameter names every stage uses. A use chooses it."""

CONFIG_FILE = "config.json"
_HASH_TABLES = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
"""Checkpoints store these integers of an n-gram embedding, though they follow from the config."""


def read_config(model: Path) -> PreTrainedConfig:
    """Return the normalised config from the load stage's output."""
    fields = json.loads((model / CONFIG_FILE).read_bytes())
    return CONFIG_MAPPING[fields["model_type"]].from_dict(fields)


def decoder_class(config: PreTrainedConfig) -> Any:
    """Return the class of a decoder-only language model, with its vision tower if it has one."""
    model_type = config.model_type
    if config.is_encoder_decoder:
        raise UnsupportedError(
            f"{model_type} is an encoder-decoder model. Only decoder-only models generate."
        )
    if model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", True
    ):
        raise UnsupportedError(
            f"This {model_type} model is an encoder, so it cannot generate. To embed texts by the mean of "
            "its hidden states, add model.use=embed."
        )
    mappings = [modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING]
    if getattr(config, "vision_config", None) is not None:
        mappings.insert(0, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    for mapping in mappings:
        if type(config) in mapping:
            return mapping[type(config)]
    raise UnsupportedError(
        f"Model type {config.model_type!r} is not a decoder-only language model in transformers. "
        "See docs/reference/models.md for the types that build."
    )


def empty_model(config: PreTrainedConfig, model_class: ModelClass = decoder_class) -> PreTrainedModel:
    """Return the model in fp32 with its parameters on the meta device.

    Buffers that no checkpoint stores, such as rotary frequencies, are computed for real, as are
    the `computed_tables`.
    """
    with torch.device("meta"):
        model = model_class(config)._from_config(config, dtype=torch.float32, attn_implementation="eager")
    for owner in [module for module in model.modules() if isinstance(module, PreTrainedModel)][::-1]:
        _compute_buffers(owner, owner)
    return model.eval().requires_grad_(False)


def computed_tables(model: PreTrainedModel) -> dict[str, np.ndarray]:
    """Return the stored buffers of an empty model that a graph takes from the config, by their names."""
    return {name: table.numpy() for name, table in model.state_dict().items() if name.endswith(_HASH_TABLES)}


def _compute_buffers(owner: PreTrainedModel, module: torch.nn.Module) -> bool:
    """Return whether the module holds any buffer that had to be computed. Its parent may be what fills it."""
    in_children = [_compute_buffers(owner, child) for child in module.children()]
    pending = {
        name: buffer
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.is_meta and name in (*module._non_persistent_buffers_set, *_HASH_TABLES)
    }
    for name, buffer in pending.items():
        setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    if found := bool(pending) or any(in_children):
        owner._init_weights(module)
    return found


def decoder_layers(model: torch.nn.Module) -> torch.nn.ModuleList:
    """Return the stack of repeated layers, which in a model with towers is the language half's.

    Of the outermost lists of modules, it is the one with the most parameters.
    """
    decoder = model.get_decoder() if isinstance(model, PreTrainedModel) else model
    for owner in (decoder, model):
        stacks = {
            module: (-name.count("."), sum(parameter.numel() for parameter in module.parameters()))
            for name, module in owner.named_modules()
            if isinstance(module, torch.nn.ModuleList) and len(module)
        }
        if stacks:
            return max(stacks, key=stacks.__getitem__)
    raise UnsupportedError(f"{type(model).__name__} has no stack of layers, so it cannot be built.")


def first_position(model: torch.nn.Module) -> int:
    """Return the position of a text's first token. RoBERTa and its kin start after the padding token's id."""
    tables = (getattr(module, "position_embeddings", None) for module in model.modules())
    padding = next((table.padding_idx for table in tables if isinstance(table, torch.nn.Embedding)), None)
    return 0 if padding is None else padding + 1


def tied_groups(model: PreTrainedModel) -> list[list[str]]:
    """Return each group of parameter names that share one tensor."""
    groups = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        groups[id(tensor)].append(name)
    return [names for names in groups.values() if len(names) > 1]
