"""Decides whether a model is run whole or one layer at a time."""

from stages.lib.cgroups import usable_memory
from stages.lib.models.facts import ModelFacts

_COPIES = 4
"""ONNX Runtime widens and repacks weights as it loads them, and prefill and decode may each hold them."""
_FP32 = 4
_LARGEST_WHOLE = 3 * 2**30
"""Past this many bytes of float32 weights, a model is cut into layers even where it would fit."""


def prefers_layerwise(facts: ModelFacts) -> bool:
    """Return whether holding the model at once would take much memory, or more than there is."""
    return _weight_bytes(facts) > _LARGEST_WHOLE or needs_layerwise(facts)


def needs_layerwise(facts: ModelFacts) -> bool:
    """Return whether the model is too large to hold at once.

    This goes by the machine's memory, not by what is free, so that the answer and its key stay the same.
    """
    return _weight_bytes(facts) * _COPIES > usable_memory()


def _weight_bytes(facts: ModelFacts) -> int:
    return (facts.sizes.parameters + facts.sizes.vision_parameters) * _FP32
