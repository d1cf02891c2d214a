"""Runs one uncached, unpadded pass of transformers over every probe, and watches inside its layers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from stages.lib.models.facts import VisionFacts
from stages.lib.models.tower_inputs import Prompt, processor_outputs
from stages.lib.models.towers import image_features
from stages.lib.models.wrapping import wrapped
from stages.lib.probes.arrays import ByProbe
from stages.lib.probes.inputs import Probe, probe_pixels
from stages.lib.probes.reference_model import ReferenceModel
from stages.lib.uses.generate.outputs import hidden_name, route_names


class Route(NamedTuple):
    """What a top-k chose, and the scores that it chose from."""

    chosen: np.ndarray
    scores: np.ndarray

    def without_masked(self) -> "Route":
        """Return the route with -1 for each masked choice, as when a token has fewer than k before it."""
        is_masked = np.take_along_axis(self.scores, self.chosen, -1) == -np.inf
        return Route(np.where(is_masked, -1, self.chosen), self.scores)


class TopKs(TorchFunctionMode):
    """Shows the route of each top-k to `watch`, which may return another for it to take instead."""

    def __init__(self, watch: Callable[[Route], Route | None]) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.topk, torch.Tensor.topk):
            own = Route(result.indices.numpy().copy(), args[0].numpy().copy())
            if forced := self._watch(own):
                chosen = torch.tensor(forced.chosen)
                return torch.return_types.topk((args[0].gather(-1, chosen), chosen))
        return result


_PROBE: ContextVar[Probe] = ContextVar("probe")
"""The probe that is running. Each paused call has a context of its own."""


class Pass(ExitStack):
    """Offers the `calls` that run the probes, for `ReferenceModel.run`, and watches them while it is entered.

    Given `keep`, it hands over each inner array that validation needs as soon as that is whole.
    """

    def __init__(
        self,
        reference: ReferenceModel,
        probes: Sequence[Probe],
        vision: VisionFacts | None,
        keep: Callable[[str, ByProbe], None] | None = None,
    ) -> None:
        super().__init__()
        self._reference, self._probes, self._vision, self._keep = reference, probes, vision, keep
        self._seen: dict[str, ByProbe] = defaultdict(dict)
        self._routes: dict[str, list[Route]] = defaultdict(list)
        """What each probe's routers have chosen in the layer that it is in."""
        self.calls: list[Callable[[], None]] = [partial(self._forward, probe) for probe in probes]
        self.logits: ByProbe = {}
        """The logits at each probe's kept positions."""

    def __enter__(self) -> Self:
        if self._keep:
            self.callback(self._flush, self._keep)
            self.enter_context(TopKs(self._route))
            for index, layer in enumerate(self._reference.layers):
                self.enter_context(wrapped(layer, partial(self._layer, index)))
            if self._vision:
                self.enter_context(
                    wrapped(self._reference.network.base_model, self._tower, "get_image_features")
                )
        return self

    def _forward(self, probe: Probe) -> None:
        inputs, token = image_inputs(probe, self._vision), _PROBE.set(probe)
        try:
            self.logits[probe.name] = self._reference.logits([probe.token_ids], probe.kept, **inputs)[0]
        finally:
            _PROBE.reset(token)

    def _layer(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (probe := _PROBE.get(None)) is None:
            return forward(*args, **kwargs)
        tokens, hidden = len(probe.token_ids), args[0] if args else kwargs.get("hidden_states")
        if self._reference.layerwise and hidden is not None and hidden.shape[:-1] == (1, tokens):
            self._see(probe, hidden_name(index), hidden[0].numpy().copy())
        self._routes[probe.name] = []
        result = forward(*args, **kwargs)
        for number, route in enumerate(self._routes.pop(probe.name)):
            for name, array in zip(route_names(index, number), route.without_masked(), strict=True):
                self._see(probe, name, array.reshape(tokens, -1, array.shape[-1]))
        return result

    def _route(self, route: Route) -> None:
        if probe := _PROBE.get(None):
            self._routes[probe.name].append(route)

    def _tower(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        for name, features in image_features(result).items():
            self._see(_PROBE.get(), name, features.numpy())
        return result

    def _see(self, probe: Probe, name: str, array: np.ndarray) -> None:
        self._seen[name][probe.name] = array
        if self._keep and len(self._seen[name]) == len(self._probes):
            self._keep(name, self._seen.pop(name))

    def _flush(self, keep: Callable[[str, ByProbe], None]) -> None:
        while self._seen:
            keep(*self._seen.popitem())


def image_inputs(probe: Probe, vision: VisionFacts | None) -> dict[str, torch.Tensor]:
    """Return the arguments that show transformers' model the probe's images, if it has any."""
    if not (vision and probe.grids):
        return {}
    images = [torch.from_numpy(each) for each in probe_pixels(probe, vision)]
    return processor_outputs(vision, Prompt(probe.token_ids, probe.kept[0] + 1, images, probe.grids))
