"""Chooses transformers' class for a head, and gives it the layers that sentence-transformers adds."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from stages.errors import InputError, UnsupportedError
from stages.lib.uses.shared.settings import HEAD_KEY, Dense, Head, Task
from stages.records import decode

_CLASSES: dict[Task, Any] = {
    "feature-extraction": modeling_auto.MODEL_MAPPING,
    "sequence-classification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "text-generation": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING,
}
_OTHER_HEADS = r"(^|\.)pooler\.|^(cls|lm_head|vocab_\w+|head|decoder)\."
"""Checkpoints of embedders often keep these weights from their training, though pooling reads none."""


def head_of(config: Any) -> Head:
    return decode(Head, getattr(config, HEAD_KEY))


def network_class(config: Any) -> Any:
    head, model_type = head_of(config), config.model_type
    if config.is_encoder_decoder or config.get_text_config() is not config:
        kind = "an encoder-decoder model" if config.is_encoder_decoder else "a model of more than text"
        raise UnsupportedError(
            f"{model_type} is {kind}. See docs/reference/retrieval.md for the types that build."
        )
    if type(config) not in _CLASSES[head.task]:
        raise UnsupportedError(
            f"transformers has no {model_type} model for {head.task}. See docs/reference/retrieval.md."
        )
    if not all(0 <= token < config.vocab_size for token in head.tokens):
        raise InputError(f"The tokens that give the score, {head.tokens}, are not the model's. Correct them.")
    return _with_head(_CLASSES[head.task][type(config)])


@cache
def _with_head(base: Any) -> Any:
    """Return a subclass with the head's parameters. Its forward is transformers' own."""

    def initialise(self: Any, config: Any) -> None:
        head = head_of(config)
        config.num_labels = head.labels or config.num_labels
        base.__init__(self, config)
        if head.pooling:
            self.pooler = None
            ignored = self._keys_to_ignore_on_load_unexpected or ()
            self._keys_to_ignore_on_load_unexpected = {*ignored, _OTHER_HEADS}
        width = len(head.pooling) * config.hidden_size
        for dense in (step for step in head.steps if isinstance(step, Dense)):
            if dense.inputs != width:
                raise UnsupportedError(
                    f"{dense.folder} takes {dense.inputs} values, and gets {width}. Correct it."
                )
            self.add_module(dense.folder, DenseLayer(dense))
            width = dense.outputs

    # transformers finds a model's source, and its rules for reading checkpoints, by these names.
    return type(base.__name__, (base,), {"__init__": initialise, "__module__": base.__module__})


class DenseLayer(nn.Module):
    """Its parameters are named as in the module's file."""

    def __init__(self, dense: Dense) -> None:
        super().__init__()
        self.linear = nn.Linear(dense.inputs, dense.outputs, dense.has_bias)
        self.activation = getattr(torch.nn, dense.activation)()
        self.residual: nn.Module | None = nn.Identity() if dense.has_residual else None
        if dense.has_residual and dense.inputs != dense.outputs:
            self.residual = nn.Linear(dense.inputs, dense.outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.activation(self.linear(x))
        return y if self.residual is None else y + self.residual(x)
