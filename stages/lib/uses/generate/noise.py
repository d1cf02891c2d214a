"""Measures a model's rounding noise, which is how far the last bit of its inputs moves its outputs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stages.lib.ir.factors import merging
from stages.lib.models.architecture import empty_model, read_config
from stages.lib.models.facts import ModelFacts, VisionFacts
from stages.lib.models.towers import image_features
from stages.lib.models.wrapping import wrapped
from stages.lib.probes.exported_parameters import ExportedParameters
from stages.lib.probes.inputs import Probe
from stages.lib.probes.reference_model import TransformersModel
from stages.lib.probes.statistics import relative_error
from stages.lib.runtime.bundle import Bundle
from stages.lib.thread_pools import considerate_threads
from stages.lib.uses.generate.passes import Route, TopKs, image_inputs
from stages.progress import Progress

_TWINS = 3
"""One token can decide a model's noise, and then a single draw of it is often ten times too small."""


class _Call:
    """One run of the model over a probe, which keeps its routers' choices and its outputs."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.routes: list[Route] = []
        self.outputs: dict[str, np.ndarray] = {}

    def nudged(self, values: torch.Tensor) -> torch.Tensor:
        return values

    def route(self, own: Route) -> None:
        self.routes.append(own)

    def see(self, name: str, output: np.ndarray) -> None:
        self.outputs[name] = output


class _Twin:
    """Repeats a call with the same routes, on inputs that differ in their last bit."""

    def __init__(self, call: _Call, seed: int) -> None:
        self.probe, self._routes, self._outputs = call.probe, iter(call.routes), call.outputs
        self._random = torch.Generator().manual_seed(seed)
        self.error = 0.0

    def nudged(self, values: torch.Tensor) -> torch.Tensor:
        """Move each float at random to one of its two neighbours, or leave it."""
        return values.nextafter(values * torch.randint(3, values.shape, generator=self._random))

    def route(self, own: Route) -> Route:
        return next(self._routes)

    def see(self, name: str, output: np.ndarray) -> None:
        errors = relative_error(self._outputs[name], output)
        self.error = float(errors.max(initial=self.error, where=np.isfinite(errors)))


_CALL: ContextVar[_Call | _Twin] = ContextVar("call")
"""The call that is running. Each paused call has a context of its own."""


def shipped_model(bundle: Bundle) -> TransformersModel:
    """Return transformers' model with the weights of the programs' exports, so no checkpoint is fetched."""
    exports = sorted({part.folder.parent for part in bundle.programs.values()})
    network, parameters = empty_model(read_config(bundle.model)), ExportedParameters(bundle.model, exports)
    return TransformersModel(network, parameters.names, parameters.read, layerwise=True)


@considerate_threads()
def measure_noise(bundle: Bundle, probes: Sequence[Probe], adapter: Path | None, progress: Progress) -> float:
    """Return the largest `relative_error` between a run of transformers over a probe and a twin of it."""
    model, vision = shipped_model(bundle), ModelFacts.read(bundle.model).vision
    if adapter:
        model.round(merging(adapter))
    # Images are long, so one twin of the smallest stands for them all.
    texts, images = [_Call(p) for p in probes if not p.grids], [_Call(p) for p in probes if p.grids][:1]
    twins = [_Twin(call, seed) for seed, call in enumerate(texts * _TWINS + images)]
    every: list[_Call | _Twin] = [*texts, *images, *twins]
    calls = [partial(_run, model, vision, call) for call in every]
    with (
        TopKs(lambda own: _CALL.get().route(own)),
        wrapped(model.layers[0], _first_layer),
        ExitStack() as stack,
    ):
        if vision:
            stack.enter_context(wrapped(model.network.base_model, _tower, "get_image_features"))
        total = len(calls) * len(model.layers)
        model.run(calls, stack.enter_context(progress.task("Measuring the model's rounding noise", total)))
    return max(twin.error for twin in twins)


def _run(model: TransformersModel, vision: VisionFacts | None, call: _Call | _Twin) -> None:
    _CALL.set(call)
    if inputs := image_inputs(call.probe, vision):
        inputs["pixel_values"] = call.nudged(inputs["pixel_values"])
    call.see("logits", model.logits([call.probe.token_ids], call.probe.kept, **inputs)[0])


def _first_layer(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if args:
        return forward(_CALL.get().nudged(args[0]), *args[1:], **kwargs)
    return forward(**kwargs | {"hidden_states": _CALL.get().nudged(kwargs["hidden_states"])})


def _tower(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = forward(*args, **kwargs)
    for name, features in image_features(result).items():
        _CALL.get().see(name, features.numpy())
    return result
