"""Implements transformers' attention and mask interfaces for a vision tower, which keeps no state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import bidirectional_mask_function

from stages.lib.tracing.trace_graph import UntraceableError
from stages.lib.tracing.tracer import Tracer

# With "flash" in the name, a tower hands over the bounds of its images or windows, and does not cut at them.
IMPLEMENTATION = "pipeline_flash_kernels"


@dataclass(frozen=True)
class PatchWindows:
    """Takes the place of those bounds. A patch sees its square of `side` patches, or with 0 all of them."""

    side: int = 0
    merge: int = 1


def install(tower: torch.nn.Module) -> None:
    """Make this one tower call the kernel ops that attend among patches."""
    AttentionInterface.register(IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)
    for module in tower.modules():
        if isinstance(module, PreTrainedModel):
            module.config._attn_implementation = IMPLEMENTATION


def _mask(*, mask_function: Callable[..., Tensor], attention_mask: Tensor | None = None, **_: Any) -> None:
    hides_some = attention_mask is not None and (attention_mask.is_meta or not attention_mask.all())
    if mask_function is not bidirectional_mask_function or hides_some:
        raise UntraceableError("its vision tower masks some patches")


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    cu_seq_lens_q: PatchWindows | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    windows = PatchWindows() if cu_seq_lens_q is None else cu_seq_lens_q
    is_plain = attention_mask is None and not any(isinstance(each, Tensor) for each in others.values())
    if (
        not is_plain
        or others.get("is_causal")
        or others.get("softcap")
        or not isinstance(windows, PatchWindows)
    ):
        raise UntraceableError("its vision tower's attention has a mask or a bias")
    if len(query) != 1 or not query.shape == key.shape == value.shape:
        raise UntraceableError("its vision tower's queries, keys and values are not those of one image")
    _, heads, patches, width = query.shape
    tracer = Tracer.current()
    by_patch = [x.transpose(1, 2).flatten(0, 1) for x in (query, key, value)]
    settings = {"heads": heads, "scale": float(width**-0.5 if scaling is None else scaling)}
    if windows.side:
        result = tracer.kernel(
            "WindowAttention", *by_patch, **settings, merge=windows.merge, side=windows.side
        )
    else:
        result = tracer.kernel("PatchAttention", *by_patch, **settings)
    return tracer.tensor(result, (patches, heads * width)).view(1, patches, heads, width), None
