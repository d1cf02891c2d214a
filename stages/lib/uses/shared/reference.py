"""Gives what transformers' model makes of one text, alone and with no padding."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.lib.uses.shared.network import head_of
from stages.lib.uses.shared.settings import Dense, PoolingMode
from stages.lib.uses.shared.tokenising import Tokens

_POOLS: dict[PoolingMode, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda hidden, _: hidden[0],
    "lasttoken": lambda hidden, _: hidden[-1],
    "max": lambda hidden, _: hidden.amax(0),
    "mean": lambda hidden, _: hidden.mean(0),
    "mean_sqrt_len_tokens": lambda hidden, _: hidden.sum(0) / len(hidden) ** 0.5,
    "weightedmean": lambda hidden, numbers: numbers @ hidden / numbers.sum(),
}
"""Each takes the hidden states that are pooled, and their tokens' numbers in the text, which start at 1."""


def expected_row(network: Any, text: Tokens) -> np.ndarray:
    head, inputs = head_of(network.config), {"input_ids": torch.tensor([text.ids])}
    if text.types and getattr(network.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = torch.tensor([text.types])
    if head.tokens:
        logits = network(**inputs, use_cache=False, logits_to_keep=1).logits[0, -1, list(head.tokens)]
        return np.array([logits[0] - logits[1:].sum()], np.float32)
    result = network(**inputs, use_cache=False)
    if head.labels:
        return np.asarray(result.logits[0])
    hidden, numbers = result.last_hidden_state[0, text.unpooled :], torch.arange(len(text.ids)) + 1.0
    x = torch.cat([_POOLS[mode](hidden, numbers[text.unpooled :]) for mode in head.pooling])
    for step in head.steps:
        x = network.get_submodule(step.folder)(x) if isinstance(step, Dense) else x / x.norm().clamp(1e-12)
    return x.numpy()
