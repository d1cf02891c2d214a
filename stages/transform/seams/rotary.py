"""Rotary embeddings as the Angles kernel, whose settings are measured from the module itself.

Tracing them would not do: the scaled kinds branch on the positions, and a product of position and
frequency cannot be held in fp16.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stages.transform.frame import UntraceableError
from stages.transform.tracer import Tracer


def rotary(module: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    tracer = Tracer.current()
    # Text has positions [batch, seq] or [axes, batch, seq]; a vision tower has [patches, axes].
    patches = x.ndim == 2
    positions = position_ids.t()[:, None] if patches else position_ids.view(-1, *position_ids.shape[-2:])

    def evaluate(at: Tensor) -> tuple[Tensor, Tensor]:
        shaped = at.t() if patches else at[:, None] if position_ids.ndim == 3 else at
        result = type(module).forward(module, torch.zeros(1), shaped, *args, **kwargs)
        if not isinstance(result, tuple) or len(result) != 2 or result[0].ndim != x.ndim:
            raise UntraceableError("its rotary embedding does not give a cosine and a sine for each token")
        return result[0].flatten(0, -2), result[1].flatten(0, -2)

    with tracer.paused():
        frequencies, axes, scale = _measure(module, evaluate, len(positions))
    config = getattr(module, "config", None)
    cos, sin = tracer.kernel(
        "Angles",
        positions,
        frequencies=frequencies.tolist(),
        axes=axes.tolist(),
        scale=scale,
        positions=getattr(config, "max_position_embeddings", None) or 0,
        outputs=2,
    )
    shape = (*positions.shape[1:], len(axes))
    cos, sin = tracer.tensor(cos, shape), tracer.tensor(sin, shape)
    return (cos[0], sin[0]) if patches else (cos, sin)


def _measure(
    module: torch.nn.Module, evaluate: Callable[[Tensor], tuple[Tensor, Tensor]], count: int
) -> tuple[Tensor, Tensor, float]:
    """Each column's frequency and the axis of position that turns it, and the amplitude of them all."""
    scale = float(evaluate(torch.zeros(count, 1, dtype=torch.long))[0][0, 0])
    cos, sin = evaluate(torch.eye(count, dtype=torch.long))
    angles, axes = torch.atan2(sin, cos).max(0)
    # The module's own numbers are exact, where the measured ones are an ulp off.
    exact = torch.cat([buffer.flatten().float() for buffer in module.buffers()] + [torch.zeros(1)])
    nearest = exact[(angles[:, None] - exact).abs().argmin(1)]
    frequencies = torch.where(torch.isclose(nearest, angles, rtol=1e-5, atol=0), nearest, angles)
    trial = torch.arange(count * 4).view(count, 4) * 3 + 2
    turned = trial[axes].t() * frequencies
    for actual, wave in zip(evaluate(trial), (turned.cos(), turned.sin()), strict=True):
        if not torch.allclose(actual, wave * scale, atol=1e-4):
            raise UntraceableError("its rotary embedding is not a fixed frequency for each column")
    return frequencies, axes, scale
