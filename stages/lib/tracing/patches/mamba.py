"""Traces the scan of a Mamba-2 layer as the LinearAttention kernel op, which is the same recurrence."""

import math
from typing import Any

import torch
from torch import Tensor

from stages.lib.tracing.tracer import Tracer


def mamba2_scan(
    module: Any, x: Tensor, key: Tensor, query: Tensor, step: Tensor, *_: Any, **__: Any
) -> Tensor:
    """Stand in for transformers' scan. Mamba calls the keys B, the queries C and the time step dt."""
    tracer, (least, most) = Tracer.current(), module.time_step_limit
    step = torch.nn.functional.softplus(step + module.dt_bias)
    step = step.clamp(least, most if math.isfinite(most) else None)
    by_head = x.unflatten(2, (module.num_heads, module.head_dim))
    reads = tracer.kernel(
        "LinearAttention",
        query,
        key,
        (by_head * step[..., None]).flatten(2),
        -module.A_log.exp() * step,
        key_heads=module.n_groups,
        value_heads=module.num_heads,
        key_width=module.ssm_state_size,
        value_width=module.head_dim,
    )
    return tracer.tensor(reads, x.shape) + (by_head * module.D[:, None]).flatten(2)
