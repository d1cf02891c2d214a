"""The gated delta net of Qwen3.5 and Qwen3-Next, over the convolution and delta rule kernels."""

from typing import Any

import torch
from torch import Tensor

from stages.transform.frame import UntraceableError
from stages.transform.tracer import Tracer


def delta_net(module: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    tracer = Tracer.current()
    mixed, gate, write, decay = _project(module, hidden_states)
    if module.activation not in ("silu", "swish") or module.conv1d.bias is not None:
        raise UntraceableError("its delta net's convolution has a bias, or an activation other than SiLU")
    convolved = tracer.kernel("CausalConv", mixed, module.conv1d.weight, groups=module.num_k_heads)
    result = tracer.kernel(
        "DeltaRule",
        convolved,
        -module.A_log.exp() * torch.nn.functional.softplus(decay + module.dt_bias),
        write.sigmoid(),
        key_heads=module.num_k_heads,
        value_heads=module.num_v_heads,
        key_width=module.head_k_dim,
        value_width=module.head_v_dim,
    )
    gate = gate.reshape(*hidden_states.shape[:2], module.num_v_heads, module.head_v_dim)
    return module.out_proj(module.norm(tracer.tensor(result, gate.shape), gate).flatten(2))


def _project(module: Any, x: Tensor) -> tuple[Tensor, ...]:
    """Queries, keys and values side by side; the output gate; the write strength; the decay's input."""
    if hasattr(module, "in_proj_qkv"):
        return module.in_proj_qkv(x), module.in_proj_z(x), module.in_proj_b(x), module.in_proj_a(x)
    if not hasattr(module, "in_proj_qkvz"):
        raise UntraceableError("its delta net is laid out unlike Qwen's")
    *qkv, gate, write, decay = module.fix_query_key_value_ordering(
        module.in_proj_qkvz(x), module.in_proj_ba(x)
    )
    return torch.cat([part.flatten(2) for part in qkv], -1), gate, write, decay
