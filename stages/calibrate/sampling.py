"""Has the model write its own calibration text."""

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import Cache

from stages.calibrate.openings import openings
from stages.calibrate.spill import spilled
from stages.lib.models.wrapping import wrapped
from stages.lib.probes.reference_model import ReferenceModel
from stages.lib.runtime.text.codec import TextCodec
from stages.progress import Progress

_PASSAGE = 128
"""Each token of a passage costs a reading of all the weights, so passages are short and many."""
_ROWS = 64
_RESIDENT_PARAMETERS = 1 << 28
"""The layers of a model that has no more than this stay in memory while it samples."""


def sample_tokens(
    model: ReferenceModel,
    codec: TextCodec | None,
    wanted: int,
    longest: int,
    scratch: Path,
    progress: Progress,
) -> torch.Tensor:
    """Return at least `wanted` tokens, as passages drawn from the model's own distribution."""
    length, generator = min(_PASSAGE, longest), torch.Generator().manual_seed(0)
    vocabulary = len(model.network.get_input_embeddings().weight)
    groups = openings(codec, vocabulary, math.ceil(wanted / length), length, generator).split(_ROWS)
    with ExitStack() as stack, progress.task("Sampling text", len(groups) * (length - 1)) as advance:
        is_small = model.network.num_parameters() <= _RESIDENT_PARAMETERS
        for index, layer in enumerate(model.layers):
            paging = partial(_run_paged, model, index, scratch)
            stack.enter_context(model.resident(layer) if is_small else wrapped(layer, paging))
        return torch.cat([_complete(model.network, group, generator, advance) for group in groups])


@torch.no_grad()
def _complete(
    network: Any, passages: torch.Tensor, generator: torch.Generator, advance: Callable[[int], None]
) -> torch.Tensor:
    keyword = "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"
    cache = None
    for position in range(1, passages.shape[1]):
        result = network(input_ids=passages[:, position - 1, None], use_cache=True, **{keyword: cache})
        cache = _cache_among(result.values())
        cumulative = result.logits[:, -1].softmax(-1).cumsum(-1)
        draws = torch.rand(len(passages), 1, generator=generator) * cumulative[:, -1:]
        drawn = torch.searchsorted(cumulative, draws)[:, 0].clamp(max=cumulative.shape[1] - 1)
        passages[:, position] = torch.where(passages[:, position] < 0, drawn, passages[:, position])
        advance(1)
    return passages


def _run_paged(
    model: ReferenceModel,
    index: int,
    scratch: Path,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run a layer whose weights, keys and values are in memory only for this call."""
    with model.resident(model.layers[index]):
        result = forward(*args, **kwargs)
    if (cache := _cache_among([*args, *kwargs.values()])) is not None and index < len(cache.layers):
        state = vars(cache.layers[index])
        state.update(spilled(state, scratch))
    return result


def _cache_among(values: Any) -> Cache | None:
    return next((value for value in values if isinstance(value, Cache)), None)
