"""Traces the gated delta net of Qwen3.5, Qwen3-Next and OLMo Hybrid as the ops CausalConv and DeltaRule."""

from typing import Any

import torch
from torch import Tensor

from stages.lib.tracing.trace_graph import UntraceableError
from stages.lib.tracing.tracer import Tracer


def delta_net(module: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    """Stand in for the module's forward, using its own projections and norm."""
    tracer = Tracer.current()
    mixed, gate, write, decay = _project(module, hidden_states)
    if module.activation not in ("silu", "swish") or module.conv1d.bias is not None:
        raise UntraceableError("its delta net's convolution has a bias, or an activation other than SiLU")
    convolved = tracer.kernel("CausalConv", mixed, module.conv1d.weight, groups=module.num_k_heads)
    result = tracer.kernel(
        "DeltaRule",
        convolved,
        -module.A_log.exp() * torch.nn.functional.softplus(decay + module.dt_bias),
        2 * write.sigmoid() if getattr(module, "allow_neg_eigval", False) else write.sigmoid(),
        key_heads=module.num_k_heads,
        value_heads=module.num_v_heads,
        key_width=module.head_k_dim,
        value_width=module.head_v_dim,
    )
    gate = gate.reshape(*hidden_states.shape[:2], module.num_v_heads, module.head_v_dim)
    norm, output = (
        (module.norm, module.out_proj) if hasattr(module, "norm") else (module.o_norm, module.o_proj)
    )
    return output(norm(tracer.tensor(result, gate.shape), gate).flatten(2))


def _project(module: Any, x: Tensor) -> tuple[Tensor, ...]:
    """Return queries, keys and values joined, the output gate, the write strength and the decay's input."""
    if hasattr(module, "in_proj_qkv"):
        return module.in_proj_qkv(x), module.in_proj_z(x), module.in_proj_b(x), module.in_proj_a(x)
    if hasattr(module, "g_proj"):
        mixed = torch.cat([module.q_proj(x), module.k_proj(x), module.v_proj(x)], -1)
        return mixed, module.g_proj(x), module.b_proj(x), module.a_proj(x)
    if not hasattr(module, "in_proj_qkvz"):
        raise UntraceableError("its delta net's projections have an unknown layout")
    *qkv, gate, write, decay = module.fix_query_key_value_ordering(
        module.in_proj_qkvz(x), module.in_proj_ba(x)
    )
    return torch.cat([part.flatten(2) for part in qkv], -1), gate, write, decay
