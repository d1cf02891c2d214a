"""Implements transformers' experts interface with the Experts kernel."""

from typing import Any

import torch
from torch import Tensor

from stages.transform.trace_graph import UntraceableError
from stages.transform.tracer import Tracer


def experts(module: Any, hidden_states: Tensor, chosen: Tensor, routing_weights: Tensor) -> Tensor:
    """Emit the Experts kernel for the experts that the model's own router chose."""
    tracer = Tracer.current()
    if not module.has_gate or module.has_post_expert_norm:
        raise UntraceableError("its experts are not gated MLPs")
    with tracer.paused():
        activation = _activation(module)
    matrices = [
        tracer.graph.weight(matrix, "experts", transposed=module.is_transposed)
        for matrix in (module.gate_up_proj, module.down_proj)
    ]
    biases = [module.gate_up_proj_bias, module.down_proj_bias] if module.has_bias else []
    result = tracer.kernel(
        "Experts",
        hidden_states,
        chosen,
        routing_weights,
        *matrices,
        *biases,
        k=chosen.shape[-1],
        interleaved=int(not module.is_concatenated),
        **activation,
    )
    return tracer.tensor(result, hidden_states.shape)


def _activation(module: Any) -> dict[str, float]:
    """Return the settings of the SwiGLU variant that the module computes, found by trying it."""
    gate, up = torch.linspace(-20, 20, 64)[None], torch.linspace(15, -25, 64)[None]
    packed = torch.cat([gate, up], -1) if module.is_concatenated else torch.stack([gate, up], -1).flatten(1)
    actual = module._apply_gate(packed)
    own_alpha, own_limit = (
        float(getattr(module, name, None) or getattr(module, f"swiglu_{name}", None) or 0)
        for name in ("alpha", "limit")
    )
    for alpha, beta, limit in ((1.0, 0.0, 0.0), (1.0, 0.0, own_limit), (own_alpha, 1.0, own_limit)):
        g, u = (gate.clamp(max=limit), up.clamp(-limit, limit)) if limit else (gate, up)
        if torch.allclose(actual, g * torch.sigmoid(alpha * g) * (u + beta), atol=1e-5):
            return {"alpha": alpha, "beta": beta, "limit": limit}
    raise UntraceableError("its experts' activation is not SwiGLU")
