"""One uncached, unpadded pass of transformers over every probe."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from stages.lib.models.facts import VisionFacts
from stages.lib.probes.inputs import Probe, probe_pixels
from stages.lib.probes.outputs import ByProbe, hidden_name, route_names
from stages.lib.probes.reference_model import ReferenceModel
from stages.progress import Advance

_PROBE: ContextVar[Probe] = ContextVar("probe")
"""The probe that is running. Each paused call of the model has its own."""


class Pass:
    """Runs the probes, and gives `keep` each inner array that validation needs as soon as it is whole."""

    def __init__(
        self,
        reference: ReferenceModel,
        probes: Sequence[Probe],
        vision: VisionFacts | None,
        keep: Callable[[str, ByProbe], None],
        *,
        layerwise: bool,
    ) -> None:
        self._reference, self._probes, self._vision = reference, probes, vision
        self._keep, self._layerwise = keep, layerwise
        self._seen: dict[str, ByProbe] = defaultdict(dict)

    def run(self, advance: Advance) -> ByProbe:
        """Return the logits at each probe's kept positions."""
        with ExitStack() as stack:
            for index, layer in enumerate(self._reference.layers):
                stack.enter_context(_wrapped(layer, partial(self._layer, index)))
            if self._vision:
                stack.enter_context(_wrapped(self._reference.network.base_model.visual, self._tower))
            logits = self._reference.run([partial(self._forward, probe) for probe in self._probes], advance)
        while self._seen:
            self._keep(*self._seen.popitem())
        return {probe.name: rows for probe, rows in zip(self._probes, logits, strict=True)}

    def _forward(self, probe: Probe) -> np.ndarray:
        _PROBE.set(probe)
        inputs: dict[str, Any] = {}
        if self._vision and probe.grids:
            inputs["pixel_values"] = torch.from_numpy(np.concatenate(probe_pixels(probe, self._vision)))
            inputs["image_grid_thw"] = torch.tensor([(1, *grid) for grid in probe.grids])
            inputs["mm_token_type_ids"] = (
                torch.tensor([probe.token_ids]) == self._vision.image_token_id
            ).int()
        return self._reference.logits([probe.token_ids], probe.kept, **inputs)[0]

    def _layer(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        probe = _PROBE.get()
        if self._layerwise:
            self._see(hidden_name(index), (args[0] if args else kwargs["hidden_states"])[0].numpy().copy())
        with _TopKs() as routing:
            result = forward(*args, **kwargs)
        for number, arrays in enumerate(routing.calls):
            for key, array in zip(route_names(index, number), arrays, strict=True):
                self._see(key, array.reshape(len(probe.token_ids), -1, array.shape[-1]))
        return result

    def _tower(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        self._see("vision_embeds", result.pooler_output.numpy())
        if features := getattr(result, "deepstack_features", None):
            self._see("deepstack_features", torch.stack(features).numpy())
        return result

    def _see(self, name: str, array: np.ndarray) -> None:
        self._seen[name][_PROBE.get().name] = array
        if len(self._seen[name]) == len(self._probes):
            self._keep(name, self._seen.pop(name))


class _TopKs(TorchFunctionMode):
    """Records what each top-k chooses, and the scores that it chooses from."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[np.ndarray, np.ndarray]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.topk, torch.Tensor.topk):
            self.calls.append((result.indices.numpy().copy(), args[0].numpy().copy()))
        return result


@contextmanager
def _wrapped(module: torch.nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    module.forward = partial(wrapper, module.forward)
    try:
        yield
    finally:
        del module.forward
