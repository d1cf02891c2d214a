"""Stands in for transformers' two functions that convolve each channel over the tokens so far."""

from typing import Any

from torch import Tensor
from transformers.activations import ACT2FN

from stages.lib.ir.states import DILATED_CONVOLUTION, State
from stages.lib.tracing.tracer import Tracer


def causal_conv(
    conv: Any, x: Tensor, _cache: Any, _layer: Any, activation: str | None = None, **_: Any
) -> Tensor:
    """Emit the CausalConv kernel op for [batch, channels, seq]."""
    tracer, by_token = Tracer.current(), x.transpose(1, 2)
    mixed = tracer.kernel("CausalConv", by_token, conv.weight, groups=1, silu=0)
    return _finish(tracer.tensor(mixed, by_token.shape), conv.bias, activation)


def dilated_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """Weigh the tokens that the taps of [channels, taps] fall on, for [batch, channels, seq]."""
    distances = range((weight.shape[1] - 1) * dilation, -1, -dilation)
    taps = look_back(x.transpose(1, 2), DILATED_CONVOLUTION, distances)
    return _finish((taps * weight.t()).sum(2), bias, activation)


def look_back(x: Tensor, state: State, distances: range) -> Tensor:
    """Return what [batch, seq, width] was so far before each token, as [batch, seq, distances, width]."""
    tracer, (batch, length, width) = Tracer.current(), x.shape
    found = tracer.kernel("LookBack", x, state=state.name, distances=list(distances), width=width)
    return tracer.tensor(found, (batch, length, len(distances), width))


def _finish(mixed: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    mixed = mixed if bias is None else mixed + bias
    return (ACT2FN[activation](mixed) if activation else mixed).transpose(1, 2)
