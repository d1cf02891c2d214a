"""Traces attention in a graph that takes whole texts, and so keeps no state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from stages.lib.tracing.trace_graph import UntraceableError
from stages.lib.tracing.tracer import Tracer

_FAR = 1 << 17


@dataclass(frozen=True)
class TextMask:
    """Takes a mask's place. A token sees the real tokens that are nearer than `window`, or with 0 all."""

    is_real: Tensor
    window: int | None
    """This is None for a mask of another kind, which is refused only if a layer uses it."""
    is_causal: bool = False


pytree.register_dataclass(TextMask)


def text_mask(mask_function: Callable[..., Tensor], is_real: Tensor) -> TextMask:
    """Measure what a token sees, at two neighbouring positions so that fixed spans are no window."""
    with Tracer.current().paused():
        zero, queries, keys = torch.tensor(0), torch.tensor([[_FAR], [_FAR + 1]]), torch.arange(2 * _FAR)
        try:
            seen = mask_function(zero, zero, queries, keys).expand(2, len(keys))
        except (RuntimeError, IndexError):  # It reads the input, or a table as long as the input.
            return TextMask(is_real, None)
        window, is_causal = int(seen[0, : _FAR + 1].sum()) % (_FAR + 1), not seen[0, _FAR + 1]
        ages = queries - keys
        expected = ((ages.abs() < window) | (window == 0)) & ((ages >= 0) | (not is_causal))
        return TextMask(is_real, window if torch.equal(seen, expected) else None, is_causal)


def attend(mask: TextMask, *rows: Tensor, bias: Tensor | None = None, **settings: Any) -> Tensor:
    """Emit the kernel op for a query, a key and a value of the shape [batch, seq, heads * width]."""
    if mask.window is None:
        raise UntraceableError("its attention mask is neither whole, causal nor a window")
    tracer, reach = Tracer.current(), None if bias is None else bias.shape[1] // 2
    settings |= {"window": mask.window, "causal": int(mask.is_causal), "reach": reach}
    return tracer.tensor(tracer.kernel("TextAttention", *rows, mask.is_real, bias, **settings), rows[0].shape)


def mpnet_attention(
    module: Any, hidden: Tensor, mask: TextMask, position_bias: Tensor, **_: Any
) -> tuple[Tensor]:
    """Stand in for MPNet's attention, which does not go through transformers' interface."""
    heads, rows = module.num_attention_heads, (module.q(hidden), module.k(hidden), module.v(hidden))
    sizes = {"heads": heads, "kv_heads": heads, "scale": module.attention_head_size**-0.5}
    return (module.o(attend(mask, *rows, bias=position_bias, **sizes)),)


def mpnet_bias(encoder: Any, *_: Any) -> Tensor:
    """Give each head's bias for every distance, in place of that for every pair of tokens."""
    reach = encoder.config.max_position_embeddings
    buckets = encoder.relative_position_bucket(-torch.arange(-reach, reach + 1))
    bias: Tensor = encoder.relative_attention_bias.weight[buckets].t()
    return bias
