"""Bounds the memory of transformers' plain attention, which holds a score for every pair of tokens."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

_FUNCTION = "eager_attention_forward"
_MAX_SCORES = 1 << 25


@contextmanager
def attention_in_blocks(network: torch.nn.Module) -> Iterator[None]:
    """Have the model's own attention function called on a few queries at a time, where there are many."""
    with ExitStack() as stack:
        for source in {sys.modules[type(module).__module__] for module in network.modules()}:
            if attend := vars(source).get(_FUNCTION):
                stack.callback(setattr, source, _FUNCTION, attend)
                setattr(source, _FUNCTION, partial(_in_blocks, attend))
        yield


def _in_blocks(
    attend: Callable[..., Any],
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    pairs = (query.shape[-2], key.shape[-2])
    step = max(1, _MAX_SCORES // (query.shape[:-2].numel() * key.shape[-2]))
    # A function that takes a further tensor for each pair of tokens could not be given some of the queries.
    takes_more = any(
        torch.is_tensor(given) and given.shape[-2:] == pairs for given in (*args, *kwargs.values())
    )
    if step >= pairs[0] or takes_more or (attention_mask is not None and attention_mask.shape[-2:] != pairs):
        return attend(module, query, key, value, attention_mask, *args, **kwargs)
    blocks = []
    for rows in (slice(start, start + step) for start in range(0, pairs[0], step)):
        mask = None if attention_mask is None else attention_mask[..., rows, :]
        blocks.append(attend(module, query[..., rows, :], key, value, mask, *args, **kwargs)[0])
    return torch.cat(blocks, dim=1), None
