"""Reads a config's settings for rotary position embeddings."""

from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

from stages.errors import UnsupportedError


def rope_settings(text: PreTrainedConfig) -> Iterator[dict[str, Any]]:
    """Yield the model's RoPE parameters, or each set of them where kinds of layer have their own."""
    parameters = getattr(text, "rope_parameters", None) or {}
    for settings in (parameters, *parameters.values()):
        if isinstance(settings, dict) and "rope_type" in settings:
            yield settings


def original_context(text: PreTrainedConfig) -> int | None:
    """Return the most tokens for which LongRoPE uses its short factors, or None without LongRoPE."""
    lengths = {
        int(settings["original_max_position_embeddings"])
        for settings in rope_settings(text)
        if settings["rope_type"] == "longrope"
    }
    if len(lengths) > 1:
        raise UnsupportedError(
            "This model's layers have LongRoPE of several original contexts. Only one builds."
        )
    return lengths.pop() if lengths else None
