"""One uncached, unpadded pass of transformers over every probe."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from stages.lib.models.facts import VisionFacts
from stages.lib.probes.inputs import Probe, probe_pixels
from stages.lib.probes.outputs import ByProbe, hidden_name, route_names
from stages.progress import Advance
from stages.reference.reference_model import ReferenceModel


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
        self._probe = probes[0]
        self._turn = len(reference.layers)
        self._latest: dict[str, Any] = {}
        self._towers: dict[str, Any] = {}

    def run(self, advance: Advance) -> ByProbe:
        """Return the logits at each probe's kept positions.

        Layer by layer, the model's own forward is called once for each layer. The layers before the one whose
        turn it is replay what they gave, and the call is abandoned after it.
        """
        layers = self._reference.layers
        with ExitStack() as stack:
            for index, layer in enumerate(layers):
                stack.enter_context(_wrapped(layer, partial(self._layer, index)))
            if self._vision:
                stack.enter_context(_wrapped(self._reference.network.base_model.visual, self._tower))
            for index, layer in enumerate(layers if self._layerwise else ()):
                self._turn = index
                with self._reference.resident(layer):
                    for probe in self._probes:
                        with suppress(_TurnIsOver):
                            self._forward(probe)
                self._flush()
                advance(len(self._probes))
            self._turn, logits = len(layers), {}
            for probe in self._probes:
                logits[probe.name] = self._forward(probe)
                advance(1)
        self._flush()
        return logits

    def _flush(self) -> None:
        while self._seen:
            self._keep(*self._seen.popitem())

    def _forward(self, probe: Probe) -> np.ndarray:
        self._probe, network = probe, self._reference.network
        ids, kept = torch.tensor([probe.token_ids]), torch.tensor(probe.kept, dtype=torch.long)
        inputs: dict[str, Any] = {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "use_cache": False,
        }
        if self._vision and probe.grids:
            inputs["pixel_values"] = torch.from_numpy(np.concatenate(probe_pixels(probe, self._vision)))
            inputs["image_grid_thw"] = torch.tensor([(1, *grid) for grid in probe.grids])
            inputs["mm_token_type_ids"] = (ids == self._vision.image_token_id).int()
        with torch.no_grad():
            if "logits_to_keep" in inspect.signature(network.forward).parameters:
                return network(**inputs, logits_to_keep=kept).logits[0].numpy()
            return network(**inputs).logits[0, kept].numpy()

    def _layer(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name, tokens = self._probe.name, len(self._probe.token_ids)
        if self._layerwise and index < self._turn:
            return pytree.tree_map_only(torch.Tensor, torch.clone, self._latest[name])
        if self._layerwise:
            self._seen[hidden_name(index)][name] = (
                (args[0] if args else kwargs["hidden_states"])[0].numpy().copy()
            )
        with _TopKs() as routing:
            result = forward(*args, **kwargs)
        for number, arrays in enumerate(routing.calls):
            for key, array in zip(route_names(index, number), arrays, strict=True):
                self._seen[key][name] = array.reshape(tokens, -1, array.shape[-1])
        if self._layerwise:
            self._latest[name] = result
            raise _TurnIsOver
        return result

    def _tower(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name = self._probe.name
        if name not in self._towers:
            result = self._towers[name] = forward(*args, **kwargs)
            self._seen["vision_embeds"][name] = result.pooler_output.numpy()
            if features := getattr(result, "deepstack_features", None):
                self._seen["deepstack_features"][name] = torch.stack(features).numpy()
        return type(self._towers[name])(**self._towers[name])


class _TurnIsOver(Exception):
    """The layer whose turn it was has run, so the rest of the forward pass is not needed."""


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
