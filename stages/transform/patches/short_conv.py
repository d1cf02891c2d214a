"""Traces LFM2's gated short convolution as the CausalConv kernel."""

from typing import Any

from torch import Tensor

from stages.transform.tracer import Tracer


def short_conv(module: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    """Stand in for the module's forward, using its own projections."""
    tracer = Tracer.current()
    before, after, x = module.in_proj(hidden_states).chunk(3, -1)
    mixed = tracer.tensor(
        tracer.kernel("CausalConv", before * x, module.conv.weight, groups=1, silu=0), x.shape
    )
    return module.out_proj(after * (mixed if module.conv.bias is None else mixed + module.conv.bias))
