"""Implements transformers' experts interface with the Experts and PlainExperts kernel ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stages.lib.tracing.trace_graph import UntraceableError
from stages.lib.tracing.tracer import Tracer


def experts(module: Any, hidden_states: Tensor, chosen: Tensor, routing_weights: Tensor) -> Tensor:
    """Emit a kernel op for the experts that the model's own router chose."""
    if module.has_post_expert_norm:
        raise UntraceableError("its experts end in a norm")
    if not module.has_gate:
        return _plain_experts(module, hidden_states, chosen, routing_weights)
    return gated_experts(
        *(module, hidden_states, chosen, routing_weights),
        gate=module._apply_gate,
        transposed=module.is_transposed,
        interleaved=not module.is_concatenated,
        biases=[module.gate_up_proj_bias, module.down_proj_bias] if module.has_bias else [],
    )


def gated_experts(
    module: Any,
    hidden_states: Tensor,
    chosen: Tensor,
    routing_weights: Tensor,
    *,
    gate: Callable[[Tensor], Tensor],
    transposed: bool,
    interleaved: bool = False,
    biases: Sequence[Tensor] = (),
) -> Tensor:
    """Emit the Experts kernel op for the module's two stacks. `gate` is what it computes between them."""
    tracer = Tracer.current()
    with tracer.paused():
        activation = _activation(module, gate, interleaved)
    matrices = [
        tracer.graph.weight(matrix, "experts", transposed=transposed)
        for matrix in (module.gate_up_proj, module.down_proj)
    ]
    result = tracer.kernel(
        "Experts",
        hidden_states,
        chosen,
        routing_weights,
        *matrices,
        *biases,
        k=chosen.shape[-1],
        interleaved=int(interleaved),
        **activation,
    )
    return tracer.tensor(result, hidden_states.shape)


def _plain_experts(module: Any, hidden_states: Tensor, chosen: Tensor, routing_weights: Tensor) -> Tensor:
    tracer = Tracer.current()
    with tracer.paused():
        trial = torch.linspace(-20, 20, 64)
        if module.has_bias or not torch.allclose(module.act_fn(trial), trial.relu() ** 2):
            raise UntraceableError(
                "its experts have no gate, and a bias or an activation other than ReLU squared"
            )
    matrices = [
        tracer.graph.weight(matrix, "experts", transposed=module.is_transposed)
        for matrix in (module.up_proj, module.down_proj)
    ]
    result = tracer.kernel(
        "PlainExperts", hidden_states, chosen, routing_weights, *matrices, k=chosen.shape[-1]
    )
    return tracer.tensor(result, hidden_states.shape)


def _activation(module: Any, apply_gate: Callable[[Tensor], Tensor], interleaved: bool) -> dict[str, float]:
    """Return the settings of the SwiGLU variant that the module computes, found by trying it."""
    gate, up = torch.linspace(-20, 20, 64)[None], torch.linspace(15, -25, 64)[None]
    packed = torch.stack([gate, up], -1).flatten(1) if interleaved else torch.cat([gate, up], -1)
    actual = apply_gate(packed)
    own_alpha, own_limit = (
        float(getattr(module, name, None) or getattr(module, f"swiglu_{name}", None) or 0)
        for name in ("alpha", "limit")
    )
    for alpha, beta, limit in ((1.0, 0.0, 0.0), (1.0, 0.0, own_limit), (own_alpha, 1.0, own_limit)):
        g, u = (gate.clamp(max=limit), up.clamp(-limit, limit)) if limit else (gate, up)
        if torch.allclose(actual, g * torch.sigmoid(alpha * g) * (u + beta), atol=1e-5):
            return {"alpha": alpha, "beta": beta, "limit": limit}
    raise UntraceableError("its experts' activation is not SwiGLU")
