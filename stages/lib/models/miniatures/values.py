"""Chooses the distribution of each tensor's values, so that every part of a model shows in its logits."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from stages.lib.models.portable_math import PortableMath

_SCORING = ("q_proj", "k_proj", "q_norm", "k_norm")
_SCORE_DEVIATION = 2.0
"""With less, a long prompt averages its positions away. With much more, attention amplifies rounding."""


class Distribution(Protocol):
    def draw(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """Return a tensor's next elements."""


@dataclass(frozen=True)
class Normal:
    """A normal distribution."""

    mean: float
    deviation: float

    def draw(self, generator: np.random.Generator, count: int) -> np.ndarray:
        values = generator.standard_normal(count, np.float32)
        values *= self.deviation
        values += self.mean
        return values


# These give a slow decay, so that a recurrent state outlives a chunk.
_BY_NAME = {"A_log": Normal(-2.5, 1.0), "dt_bias": Normal(-1.0, 0.5), "sinks": Normal(2.0, 1.0)}
# Gemma 4's tower clips at these bounds, which a few of its values reach.
_BY_NAME |= {
    f"{side}_{end}": Normal(at, 0.1)
    for side in ("input", "output")
    for end, at in (("min", -2.0), ("max", 2.0))
}


def matrix(width: int, gain: float = 1.0) -> Normal:
    """Return the distribution of a matrix that scales an input of this width by `gain`."""
    return Normal(0.0, gain / math.sqrt(max(width, 1)))


def distributions(model: PreTrainedModel) -> dict[str, Normal]:
    """Return a distribution for each entry of the state dict."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    result = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        gain = _score_gain(model.get_submodule(path.rpartition(".")[0])) if path.endswith(_SCORING) else 1.0
        if leaf in _BY_NAME:
            result[name] = _BY_NAME[leaf]
        elif leaf.endswith("bias"):
            result[name] = Normal(0.0, 0.1)
        elif tensor.ndim < 2 or "Norm" in type(module).__name__:
            initial = _initial_value(model, path, leaf)
            result[name] = Normal(initial + gain - 1, 0.2 * gain * (abs(initial) or 1))
        elif isinstance(module, torch.nn.Embedding) and tensor is not head:
            scale = float(getattr(module, "scalar_embed_scale", 1))
            result[name] = Normal(0.0, 1 / scale) if module is model.get_input_embeddings() else matrix(16)
        else:
            result[name] = matrix(_input_width(module, tensor), gain)
    return result


def _score_gain(attention: torch.nn.Module) -> float:
    """Return the size of queries and keys that spreads the scores as wanted, however they are scaled."""
    scaling, width = getattr(attention, "scaling", None), getattr(attention, "head_dim", None)
    return math.sqrt(_SCORE_DEVIATION / (scaling * math.sqrt(width) if scaling and width else 1))


def _input_width(module: torch.nn.Module, weight: torch.Tensor) -> int:
    if isinstance(module, Conv1D) or getattr(module, "is_transposed", False):
        return weight.shape[-2]
    return math.prod(weight.shape[1:]) if hasattr(module, "kernel_size") else weight.shape[-1]


def _initial_value(model: PreTrainedModel, path: str, leaf: str) -> float:
    """Return a vector's initial value. A norm scales by w in some models, and by 1 + w in others."""
    module = model.get_submodule(path)
    owners = (model.get_submodule(".".join(path.split(".")[:end])) for end in range(path.count("."), -1, -1))
    owner = next(parent for parent in owners if isinstance(parent, PreTrainedModel))
    empty = getattr(module, leaf)
    trial = torch.ones(empty.shape, dtype=empty.dtype)
    setattr(
        module, leaf, torch.nn.Parameter(trial, False) if isinstance(empty, torch.nn.Parameter) else trial
    )
    with torch.random.fork_rng(devices=[]), PortableMath():
        torch.default_generator.manual_seed(0)
        owner._init_weights(module)
    values = getattr(module, leaf).unique()
    setattr(module, leaf, empty)
    return float(values[0]) if len(values) == 1 else 0.0
