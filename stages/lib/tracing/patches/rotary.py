"""Traces rotary embeddings as the Angles kernel op, whose settings are measured from the module itself.

Tracing them would not do: the scaled kinds branch on the positions, and a product of position and
frequency cannot be held in fp16.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from stages.lib.models.rope import original_context
from stages.lib.tracing.trace_graph import UntraceableError
from stages.lib.tracing.tracer import Tracer


@dataclass(frozen=True)
class Phase:
    """Stands for cos + i sin, in models that turn by a complex product."""

    cos: Tensor
    sin: Tensor

    def unsqueeze(self, dim: int) -> "Phase":
        return Phase(self.cos.unsqueeze(dim), self.sin.unsqueeze(dim))

    def __getitem__(self, index: Any) -> "Phase":
        return Phase(self.cos[index], self.sin[index])

    def to(self, _: torch.device) -> "Phase":
        return self

    def __rmul__(self, other: Tensor) -> Tensor:
        real, imaginary = torch.view_as_real(other).unbind(-1)
        pairs = real * self.cos - imaginary * self.sin, real * self.sin + imaginary * self.cos
        return torch.view_as_complex(torch.stack(pairs, -1))


pytree.register_dataclass(Phase)


def rotary(module: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Stand in for the module's forward, and return cos and sin in the form that it does."""
    if not any(name.endswith("inv_freq") for name, _ in module.named_buffers()):
        # It looks cos and sin up in a table, which traces as it is.
        return type(module).forward(module, x, position_ids, *args, **kwargs)
    tracer = Tracer.current()
    # Text has positions [batch, seq] or [axes, batch, seq], a tower [patches, axes] or [1, patches, axes].
    patches = x.ndim == 2
    batched_patches = position_ids.shape[:-1] == x.shape[:2] and position_ids.ndim == 3
    positions = (
        position_ids.t()[:, None]
        if patches
        else position_ids.permute(2, 0, 1)
        if batched_patches
        else position_ids
    )
    if positions.ndim == 2:
        unsqueezed = tracer.graph.op.Unsqueeze(tracer.graph.get(positions), [0])
        positions = tracer.tensor(unsqueezed, (1, *positions.shape), positions.dtype)
    is_complex = False

    def evaluate(last: int, at: Tensor) -> tuple[Tensor, Tensor]:
        """Return cos and sin at some positions of a sequence that also has the position `last`."""
        nonlocal is_complex
        at = torch.nn.functional.pad(at, (0, 1), value=last)
        shaped = at.t() if patches else at[:, None] if position_ids.ndim == 3 else at
        shaped = at.t()[None] if batched_patches else shaped
        result = type(module).forward(module, torch.zeros(1), shaped, *args, **kwargs)
        if is_complex := isinstance(result, Tensor) and result.is_complex():
            result = result.real, result.imag
        if not isinstance(result, tuple) or len(result) != 2 or result[0].ndim != (2 if patches else 3):
            raise UntraceableError("its rotary embedding does not give a cosine and a sine for each token")
        return result[0].flatten(0, -2)[:-1], result[1].flatten(0, -2)[:-1]

    def angles(last: int) -> tuple[Any, int]:
        with tracer.paused():
            frequencies, axes, scale = _measure(module, partial(evaluate, last), len(positions))
        limit = getattr(config, "max_position_embeddings", None) or 0
        settings = {"frequencies": frequencies.tolist(), "axes": axes.tolist(), "scale": scale}
        return tracer.kernel("Angles", positions, **settings, positions=limit, outputs=2), len(axes)

    config: Any = getattr(module, "config", None)
    (cos, sin), width = angles(0)
    if original := original_context(config):
        both = zip((cos, sin), angles(original)[0], strict=True)
        cos, sin = (tracer.kernel("ByLength", short, long, length=original) for short, long in both)
    shape = (*positions.shape[1:], width)
    cos, sin = tracer.tensor(cos, shape), tracer.tensor(sin, shape)
    cos_and_sin = (cos[0], sin[0]) if patches else (cos, sin)
    return Phase(*cos_and_sin) if is_complex else cos_and_sin


def _measure(
    module: torch.nn.Module, evaluate: Callable[[Tensor], tuple[Tensor, Tensor]], count: int
) -> tuple[Tensor, Tensor, float]:
    """Return each column's frequency, the axis of position that turns it, and the amplitude of them all."""
    scale = float(evaluate(torch.zeros(count, 1, dtype=torch.long))[0][0, 0])
    cos, sin = evaluate(torch.eye(count, dtype=torch.long))
    angles, axes = torch.atan2(sin, cos).max(0)
    # The module's own numbers are exact, where the measured ones are an ulp off.
    exact = torch.cat([buffer.flatten().float() for buffer in module.buffers()] + [torch.zeros(1)])
    nearest = exact[(angles[:, None] - exact).abs().argmin(1)]
    frequencies = torch.where(torch.isclose(nearest, angles, rtol=1e-5, atol=0), nearest, angles)
    trial = torch.arange(count * 4).view(count, 4) * 3 + 2
    turned = trial[axes].t() * frequencies
    for actual, expected in zip(evaluate(trial), (turned.cos(), turned.sin()), strict=True):
        if not torch.allclose(actual, expected * scale, atol=1e-4):
            raise UntraceableError("its rotary embedding is not a fixed frequency for each column")
    return frequencies, axes, scale
