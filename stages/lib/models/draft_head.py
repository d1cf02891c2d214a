"""Builds transformers' own modules for the draft head that Qwen3.5 and Qwen3-Next store as `mtp.*`.

The head is one full-attention layer. It takes the model's final hidden state for a token and the embedding of
the next token, and predicts the token after that. It uses the model's own embedding and output matrix.
"""

import copy
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import MtpModel

from stages.lib.models.architecture import empty_model

HEAD = "mtp"
"""The start of the names of the head's parameters, in a checkpoint and in our index alike."""


def one_layer_model(model: PreTrainedModel) -> PreTrainedModel:
    """Return an empty text model whose only layer is like the head's."""
    config: Any = copy.deepcopy(model.config.get_text_config())
    config.num_hidden_layers = config.num_mtp_layers = 1
    config.layer_types = config.mtp_layer_types = ["full_attention"]
    config._experts_implementation = "eager"
    return empty_model(config)


def empty_head(model: PreTrainedModel) -> Any:
    """Return the model's head, with its own parameters on the meta device."""
    # Its constructor initialises the modules that it borrows, so it borrows those of a stand-in first.
    stand_in = one_layer_model(model)
    with torch.device("meta"):
        head = MtpModel(stand_in, 1)
    head.tie_with_main_model(model)
    return head.eval().requires_grad_(False)
