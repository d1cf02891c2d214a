"""Implements transformers' attention and mask interfaces with the Attention kernel ops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stages.lib.models.facts import Lookahead
from stages.lib.tracing.patches.indexer import Selection
from stages.lib.tracing.patches.text_attention import TextMask, attend, text_mask
from stages.lib.tracing.trace_graph import OWN_ATTENTION, UntraceableError
from stages.lib.tracing.tracer import Tracer

_FAR = 1 << 17


@dataclass(frozen=True)
class Causal:
    """Takes a mask's place. A token sees itself and the `window` - 1 before it; with 0, all before it."""

    window: int | None
    """This is None for a mask of another kind, which is refused only if a layer uses it."""
    chunked: bool = False
    """Whether the windows are fixed spans of the sequence, and do not slide with the token."""

    def __getitem__(self, index: tuple[Any, ...]) -> "Causal":
        if not all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in index):
            raise UntraceableError(OWN_ATTENTION)
        return self


def mask(
    *,
    mask_function: Callable[..., Tensor],
    local_size: int | None = None,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Causal | TextMask:
    """Measure the mask's window, at two neighbouring positions so that fixed spans do not pass for one.

    A graph that takes whole texts has an input that marks their real tokens, and gets a `TextMask`.
    """
    if not Tracer.current().is_chunked and attention_mask is not None and attention_mask.is_meta:
        return text_mask(mask_function, attention_mask)
    with Tracer.current().paused():
        far = max(local_size or 0, _FAR) + 2
        zero, queries, keys = torch.tensor(0), torch.tensor([[far], [far + 1]]), torch.arange(far + 4)
        try:
            seen = mask_function(zero, zero, queries, keys).expand(2, -1)
            window = int(seen[0].sum()) % (far + 1)
        except (RuntimeError, IndexError):  # It reads the input, or a table as long as the input.
            return Causal(None)
        ages = queries - keys
        if local_size and torch.equal(seen, (ages >= 0) & (ages <= queries % local_size)):
            return Causal(local_size, chunked=True)
        return Causal(window if torch.equal(seen, (ages >= 0) & ((ages < window) | (window == 0))) else None)


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    lookahead: Lookahead | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Emit an attention kernel op, which keeps the keys and values itself unless it takes whole texts."""
    for name, argument in others.items():
        if isinstance(argument, Tensor) and name != "position_ids":
            raise UntraceableError(f"its attention takes `{name}`, for which the kernel has no input")
    batch, heads, length, width = query.shape
    tracer, is_plain = Tracer.current(), value.shape[-1] == width and not softcap and s_aux is None
    rows = [x.transpose(1, 2).flatten(2) for x in (query, key, value)]
    scale = float(width**-0.5 if scaling is None else scaling)
    sizes = {"heads": heads, "kv_heads": key.shape[1], "key_width": width, "value_width": value.shape[-1]}
    settings = {**sizes, "scale": scale, "softcap": float(softcap or 0)}
    match attention_mask:
        case Selection(dropped, group):
            result = tracer.kernel(
                "SparseAttention", dropped, *rows, s_aux, **settings, window=0, group=group
            )
        case Causal(int(window), False) if lookahead and (window or not lookahead.only_in_windows):
            assert s_aux is None, "no model with lookahead has sinks"
            result = tracer.kernel("LookaheadAttention", *rows, **settings, window=window)
        case Causal(int(window), chunked):
            kernel = "ChunkedAttention" if chunked else "Attention"
            result = tracer.kernel(kernel, *rows, s_aux, **settings, window=window)
        case TextMask() if is_plain:
            mixed = attend(attention_mask, *rows, heads=heads, kv_heads=key.shape[1], scale=scale)
            return mixed.unflatten(2, (heads, -1)), None
        case TextMask():
            raise UntraceableError("its attention has a soft cap, sinks or values of another width")
        case _:
            raise UntraceableError("its attention mask is neither causal nor a window")
    return tracer.tensor(result, (batch, length, heads * value.shape[-1])).unflatten(2, (heads, -1)), None
