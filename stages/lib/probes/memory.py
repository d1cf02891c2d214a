"""Decides whether a model can be validated whole on this machine."""

from contextlib import suppress
from pathlib import Path

import psutil

from stages.lib.models.facts import ModelFacts

_COPIES = 4
"""ONNX Runtime widens and repacks weights as it loads them, and prefill and decode may each hold them."""
_FP32 = 4
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def needs_layerwise(facts: ModelFacts) -> bool:
    """Return whether the model is too large to hold at once.

    This goes by the machine's memory, not by what is free, so that the answer and its key stay the same.
    """
    memory = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        memory = min(memory, int(_CONTAINER_LIMIT.read_text()))
    return (facts.sizes.parameters + facts.sizes.vision_parameters) * _FP32 * _COPIES > memory
