"""One uncached, unpadded pass of transformers over every probe."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from stages.lib.models.facts import VisionFacts
from stages.lib.models.towers import image_features
from stages.lib.models.wrapping import wrapped
from stages.lib.probes.arrays import ByProbe
from stages.lib.probes.reference_model import ReferenceModel
from stages.lib.probes.statistics import relative_error
from stages.lib.uses.generate.modes import Route, TopKs, WideProducts
from stages.lib.uses.generate.outputs import hidden_name, route_names
from stages.lib.uses.generate.probes import Probe, probe_pixels


@dataclass(frozen=True)
class _Call:
    """One run of the model over a probe."""

    probe: Probe
    is_twin: bool = False
    """Whether it repeats an earlier call with products in float64, to show how much rounding matters."""
    routes: deque[Route] = field(default_factory=deque)
    """What the earlier call's routers chose, which its twin must follow."""
    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    """The earlier call's logits and image features, with which its twin compares its own."""


_CALL: ContextVar[_Call] = ContextVar("call")
"""The call that is running. Each paused call has a context of its own."""


class Pass(ExitStack):
    """Offers the `calls` that run the probes, for `ReferenceModel.run`, and watches them while it is entered.

    Given `keep`, it hands over each inner array that validation needs as soon as that is whole, and it
    measures the model's rounding noise.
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
        firsts = [_Call(probe) for probe in probes]
        # Images are long, so the smallest stands for them all.
        repeated = [c for c in firsts if not c.probe.grids] + [c for c in firsts if c.probe.grids][:1]
        twins = [_Call(call.probe, True, call.routes, call.outputs) for call in repeated if keep]
        self.calls: list[Callable[[], None]] = [partial(self._forward, call) for call in (*firsts, *twins)]
        self.logits: ByProbe = {}
        """The logits at each probe's kept positions."""
        self.noise = 0.0
        """The largest `relative_error` between a call and its twin."""

    def __enter__(self) -> Self:
        if self._keep:
            self.callback(self._flush, self._keep)
            for index, layer in enumerate(self._reference.layers):
                self.enter_context(wrapped(layer, partial(self._layer, index)))
            if self._vision:
                self.enter_context(
                    wrapped(self._reference.network.base_model, self._tower, "get_image_features")
                )
        return self

    def _forward(self, call: _Call) -> None:
        probe, inputs = call.probe, {}
        if self._vision and probe.grids:
            inputs = _image_inputs(probe, self._vision)
        token = _CALL.set(call)
        try:
            logits = self._reference.logits([probe.token_ids], probe.kept, **inputs)[0]
        finally:
            _CALL.reset(token)
        self._compare(call, "logits", logits)
        self.logits.setdefault(probe.name, logits)

    def _layer(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (call := _CALL.get(None)) is None:
            return forward(*args, **kwargs)
        if call.is_twin:
            with TopKs(call.routes), WideProducts():
                return forward(*args, **kwargs)
        tokens, hidden = len(call.probe.token_ids), args[0] if args else kwargs.get("hidden_states")
        if self._reference.layerwise and hidden is not None and hidden.shape[:-1] == (1, tokens):
            self._see(call, hidden_name(index), hidden[0].numpy().copy())
        with TopKs() as routing:
            result = forward(*args, **kwargs)
        call.routes.extend(routing.routes)
        for number, route in enumerate(routing.routes):
            for name, array in zip(route_names(index, number), route.without_masked(), strict=True):
                self._see(call, name, array.reshape(tokens, -1, array.shape[-1]))
        return result

    def _tower(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = _CALL.get()
        with WideProducts() if call.is_twin else ExitStack():
            result = forward(*args, **kwargs)
        for name, features in image_features(result).items():
            array = features.numpy()
            self._compare(call, name, array)
            if not call.is_twin:
                self._see(call, name, array)
        return result

    def _compare(self, call: _Call, name: str, array: np.ndarray) -> None:
        if call.is_twin:
            errors = relative_error(call.outputs.pop(name), array)
            self.noise = float(errors.max(initial=self.noise, where=np.isfinite(errors)))
        else:
            call.outputs[name] = array

    def _see(self, call: _Call, name: str, array: np.ndarray) -> None:
        self._seen[name][call.probe.name] = array
        if self._keep and len(self._seen[name]) == len(self._probes):
            self._keep(name, self._seen.pop(name))

    def _flush(self, keep: Callable[[str, ByProbe], None]) -> None:
        while self._seen:
            keep(*self._seen.popitem())


def _image_inputs(probe: Probe, vision: VisionFacts) -> dict[str, torch.Tensor]:
    """Return the probe's images in the form that transformers' processors give them."""
    pixels = torch.from_numpy(np.concatenate(probe_pixels(probe, vision)))
    if vision.tile:
        return {"pixel_values": pixels.view(*vision.tile.shape[:-4], *pixels.shape)}
    return {
        "pixel_values": pixels,
        "image_grid_thw": torch.tensor([(1, *grid) for grid in probe.grids]),
        "mm_token_type_ids": (torch.tensor([probe.token_ids]) == vision.image_token_id).int(),
    }
