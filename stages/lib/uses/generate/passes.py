"""Runs one uncached, unpadded pass of transformers over every probe, and watches inside its layers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

from stages.lib.models.facts import VisionFacts
from stages.lib.models.towers import image_features, merge_order
from stages.lib.models.wrapping import wrapped
from stages.lib.probes.arrays import ByProbe
from stages.lib.probes.inputs import Probe, probe_pixels
from stages.lib.probes.reference_model import ReferenceModel
from stages.lib.probes.statistics import relative_error
from stages.lib.uses.generate.outputs import hidden_name, route_names

_TWINS = 3
"""One token can decide a model's noise, and then a single draw of it is often ten times too small."""


class Route(NamedTuple):
    """What a top-k chose, and the scores that it chose from."""

    chosen: np.ndarray
    scores: np.ndarray

    def without_masked(self) -> "Route":
        """Return the route with -1 for each masked choice, as when a token has fewer than k before it."""
        is_masked = np.take_along_axis(self.scores, self.chosen, -1) == -np.inf
        return Route(np.where(is_masked, -1, self.chosen), self.scores)


class TopKs(TorchFunctionMode):
    """Records each top-k. Given `forced` routes, it makes each take the next of those instead."""

    def __init__(self, forced: Iterator[Route] | None = None) -> None:
        super().__init__()
        self._forced = forced
        self.routes: list[Route] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.topk, torch.Tensor.topk):
            return func(*args, **kwargs or {})
        if self._forced is not None:
            chosen = torch.tensor(next(self._forced).chosen)
            return torch.return_types.topk((args[0].gather(-1, chosen), chosen))
        result = func(*args, **kwargs or {})
        self.routes.append(Route(result.indices.numpy().copy(), args[0].numpy().copy()))
        return result


@dataclass(frozen=True)
class _Call:
    """One run of the model over a probe."""

    probe: Probe
    routes: list[Route] = field(default_factory=list)
    """What its routers chose."""
    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    """Its logits and image features."""


class _Twin:
    """Repeats a call on inputs that differ in their last bit, so that every rounding falls anew.

    It follows the call's routes, and its outputs are compared with the call's.
    """

    def __init__(self, call: _Call, seed: int) -> None:
        self.probe, self.routes, self.outputs = call.probe, iter(call.routes), call.outputs
        self._random = torch.Generator().manual_seed(seed)

    def nudged(self, values: torch.Tensor) -> torch.Tensor:
        """Move each float at random to one of its two neighbours, or leave it."""
        return values.nextafter(values * torch.randint(3, values.shape, generator=self._random))


_CALL: ContextVar[_Call | _Twin] = ContextVar("call")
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
        # Images are long, so one run of the smallest stands for them all.
        texts, images = [c for c in firsts if not c.probe.grids], [c for c in firsts if c.probe.grids]
        repeated = texts * _TWINS + images[:1]
        twins = [_Twin(call, seed) for seed, call in enumerate(repeated) if keep]
        self.calls: list[Callable[[], None]] = [partial(self._forward, call) for call in firsts + twins]
        self.logits: ByProbe = {}
        """The logits at each probe's kept positions."""
        self.noise = 0.0
        """The largest `relative_error` between a call and a twin."""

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

    def _forward(self, call: _Call | _Twin) -> None:
        probe, inputs = call.probe, {}
        if self._vision and probe.grids:
            inputs = _image_inputs(probe, self._vision)
            if isinstance(call, _Twin):
                inputs["pixel_values"] = call.nudged(inputs["pixel_values"])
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
        if isinstance(call, _Twin):
            if index == 0 and args:
                args = call.nudged(args[0]), *args[1:]
            elif index == 0:
                kwargs["hidden_states"] = call.nudged(kwargs["hidden_states"])
            with TopKs(call.routes):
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
        call, result = _CALL.get(), forward(*args, **kwargs)
        for name, features in image_features(result).items():
            array = features.numpy()
            self._compare(call, name, array)
            if isinstance(call, _Call):
                self._see(call, name, array)
        return result

    def _compare(self, call: _Call | _Twin, name: str, array: np.ndarray) -> None:
        if isinstance(call, _Twin):
            errors = relative_error(call.outputs[name], array)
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
    images = [torch.from_numpy(each) for each in probe_pixels(probe, vision)]
    pixels, is_image = torch.cat(images), (torch.tensor([probe.token_ids]) == vision.image_token_id).int()
    if vision.tile:
        inputs = {"pixel_values": pixels.view(*vision.tile.shape[:-4], *pixels.shape)}
        if vision.attends_across_prompt:
            return inputs | {
                "token_type_ids": (torch.arange(len(probe.token_ids)) > probe.kept[0]).int()[None]
            }
        return inputs | ({"token_type_ids": is_image} if vision.lookahead else {})
    if vision.token_budget:
        places = (np.divmod(merge_order(grid, vision.merge_size), grid[1]) for grid in probe.grids)
        positions = [torch.from_numpy(np.stack([column, row], 1)) for row, column in places]
        return {
            "pixel_values": pad_sequence(images, batch_first=True),
            "image_position_ids": pad_sequence(positions, batch_first=True, padding_value=-1),
            "mm_token_type_ids": is_image,
        }
    grids = torch.tensor([(1, *grid) for grid in probe.grids])
    return {"pixel_values": pixels, "image_grid_thw": grids, "mm_token_type_ids": is_image}
