"""Gathers the statistics of a model's matrices, while gradients flow through it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stages.calibrate.statistics import Statistics
from stages.lib.ir.weight_spec import WeightSpec

_PRODUCTS: dict[Any, int] = {
    functional.linear: 0,
    functional.embedding: 0,
    torch.matmul: 0,
    Tensor.matmul: 0,
    Tensor.__matmul__: 0,
    torch.addmm: 1,
}
"""For each function, which argument is its input. Its matrix comes next."""

Observation = tuple[WeightSpec, Tensor, Statistics]
"""A weight, its matrix as [out, in], and that matrix's statistics. Experts give one each, in their order."""


class Observer(TorchFunctionMode):
    """Watches the products that run while it is entered, and the experts for as long as the model lives."""

    def __init__(self, network: torch.nn.Module, specs: Iterable[WeightSpec]) -> None:
        super().__init__()
        self._network = network
        self._specs = {spec.parameters: spec for spec in specs}
        self._names = {id(network.get_parameter(name)): name for names in self._specs for name in names}
        self._uses: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._statistics: dict[WeightSpec, Statistics] = {}
        self._routed: dict[Any, list[list[Tensor]]] = defaultdict(list)
        for module in network.modules():
            if all(id(getattr(module, name, None)) in self._names for name in ("gate_up_proj", "down_proj")):
                module.register_forward_hook(self._watch_experts, with_kwargs=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        at = _PRODUCTS.get(func, len(args))
        if at + 1 >= len(args) or not (name := self._names.get(id(args[at + 1]))):
            return result
        result = result if result.requires_grad else result.requires_grad_().clone()
        result.register_hook(partial(self._keep_use, name, args[at].detach()))
        return result

    def _keep_use(self, name: str, given: Tensor, gradient: Tensor) -> None:
        self._uses[name].append((given, gradient.flatten(0, -2)))

    def _watch_experts(self, module: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        if result.requires_grad:
            given = [tensor.detach() for tensor in (*args, *kwargs.values())]
            result.register_hook(lambda gradient: self._routed[module].append([*given, gradient]))

    def end_batch(self) -> None:
        """Add the products that gradients have reached to their matrices' statistics."""
        for names, spec in self._specs.items():
            if not all(name in self._uses for name in names):
                continue
            if spec not in self._statistics:
                self._statistics[spec] = Statistics(spec.shape)
            for uses in zip(*(self._uses[name] for name in names), strict=False):
                (given, *_), gradients = zip(*uses, strict=True)
                gradient = torch.cat(gradients, 1) if len(gradients) > 1 else gradients[0]
                if given.is_floating_point():
                    self._statistics[spec].add_products(given.flatten(0, -2), gradient)
                else:
                    self._statistics[spec].add_lookups(given.flatten(), gradient)
        self._uses.clear()

    def take(self, owner: torch.nn.Module) -> Iterator[Observation]:
        """Yield and forget what is known of a module's matrices, which must be in memory."""
        own = {self._names.get(id(parameter)) for parameter in owner.parameters()}
        for spec in [spec for spec in self._statistics if spec.parameters[0] in own]:
            yield spec, self._values(spec), self._statistics.pop(spec)
        for module in owner.modules():
            if module in self._routed:
                yield from self._experts(module, *map(torch.cat, zip(*self._routed.pop(module), strict=True)))

    def _experts(
        self, module: Any, hidden: Tensor, chosen: Tensor, routing_weights: Tensor, gradients: Tensor
    ) -> Iterator[Observation]:
        """Run each expert again on its own tokens, so that one expert's statistics are held at a time."""
        specs = [self._specs[self._names[id(each)],] for each in (module.gate_up_proj, module.down_proj)]
        shared = Statistics((gradients.shape[1], hidden.shape[1]))
        shared.add_products(hidden, gradients)
        prior = shared.hessian()
        for expert, (gate_up, down) in enumerate(zip(*map(self._values, specs), strict=True)):
            tokens, rank = torch.where(chosen == expert)
            given, gradient = hidden[tokens], gradients[tokens] * routing_weights[tokens, rank, None]
            bias = module.gate_up_proj_bias.data[expert] if module.has_bias else None
            with torch.enable_grad():
                inner = functional.linear(given, gate_up, bias).requires_grad_()
                gated = module._apply_gate(inner)
            inward, outward = Statistics(gate_up.shape, prior=prior), Statistics(down.shape)
            inward.add_products(given, *torch.autograd.grad(gated, inner, gradient @ down))
            outward.add_products(gated.detach(), gradient)
            yield specs[0], gate_up, inward
            yield specs[1], down, outward

    def _values(self, spec: WeightSpec) -> Tensor:
        parts = [self._network.get_parameter(name).data for name in spec.parameters]
        values = parts[0] if len(parts) == 1 else torch.cat(parts)
        return values.mT if spec.transposed else values
