"""Trace each kind of layer once, and leave a `Layer` node in the spine for every layer."""

from collections import ChainMap
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree

from stages.transform.frame import Frame
from stages.transform.tracer import Tracer

_INDEX_ATTRIBUTES = ("layer_idx", "layer_index", "layer_id", "layer_number", "layer_num")


@dataclass(frozen=True)
class Kind:
    graph: ir.Graph
    results: Any
    """What the layer's forward returned, and what it left for later layers in a mapping that it was given."""


class LayerStack:
    """Two layers are one kind if their structure, plain attributes and arguments agree.

    A layer's own index is left out of that, and is hidden from its code to prove that it does not matter.
    """

    def __init__(self, tracer: Tracer, model: torch.nn.Module, layers: torch.nn.ModuleList) -> None:
        self._tracer = tracer
        self._kinds: dict[Any, Kind] = {}
        prefix = next(name for name, module in model.named_modules() if module is layers)
        for index, layer in enumerate(layers):
            own = partial(type(layer).forward, layer)
            layer.forward = partial(self._call, layer, own, f"{prefix}.{index}", index)

    @property
    def graphs(self) -> list[ir.Graph]:
        return [kind.graph for kind in self._kinds.values()]

    def _call(
        self,
        layer: torch.nn.Module,
        forward: Callable[..., Any],
        prefix: str,
        index: int,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        tracer = self._tracer
        boards = {name: board for name, board in kwargs.items() if isinstance(board, MutableMapping)}
        leaves, layout = pytree.tree_flatten(
            (args, kwargs, {name: dict(kwargs.pop(name)) for name in boards})
        )
        with tracer.paused():
            signature: Any = (_describe(layer), str(layout), tuple(map(self._describe_argument, leaves)))
        if signature not in self._kinds:
            try:
                with _without_index(layer):
                    self._kinds[signature] = self._trace(forward, prefix, leaves, layout)
            except AttributeError:
                signature = (signature, index)
                self._kinds[signature] = self._trace(forward, prefix, leaves, layout)
        kind = self._kinds[signature]
        values = tracer.kernel(
            "Layer",
            *filter(self._is_traced, leaves),
            kind=kind.graph.name,
            prefix=prefix,
            index=index,
            outputs=len(kind.graph.outputs),
        )
        given = iter(values)
        results, posted = pytree.tree_map_only(
            torch.Tensor, lambda t: tracer.tensor(next(given), t.shape, t.dtype), kind.results
        )
        for name, entries in posted.items():
            boards[name].update(entries)
        return results

    def _trace(self, forward: Callable[..., Any], prefix: str, leaves: list[Any], layout: Any) -> Kind:
        tracer, spine = self._tracer, self._tracer.frame
        traced = [self._is_traced(leaf) for leaf in leaves]
        names = {
            key: name.removeprefix(prefix) if name.startswith(f"{prefix}.") else name
            for key, name in tracer.names.items()
        }
        tracer.frame = frame = Frame(tracer.markers, names)
        try:
            inner = [
                tracer.input(f"input_{index}", leaf.shape, leaf.dtype) if traced[index] else leaf
                for index, leaf in enumerate(leaves)
            ]
            args, kwargs, read = pytree.tree_unflatten(inner, layout)
            boards = {name: ChainMap({}, entries) for name, entries in read.items()}
            results = (
                forward(*args, **kwargs, **boards),
                {name: board.maps[0] for name, board in boards.items()},
            )
            with tracer.paused():
                outputs = [frame.get(x) for x in pytree.tree_leaves(results) if isinstance(x, torch.Tensor)]
        finally:
            tracer.frame = spine
        return Kind(frame.op.graph(frame.inputs, outputs, f"Layer{len(self._kinds)}"), results)

    def _is_traced(self, leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and self._tracer.frame.is_traced(leaf)

    def _describe_argument(self, leaf: Any) -> Any:
        return (leaf.shape, leaf.dtype) if self._is_traced(leaf) else _plain(leaf)


def _describe(layer: torch.nn.Module) -> tuple[Any, ...]:
    return tuple(
        (
            name,
            type(module),
            tuple((key, _plain(x)) for key, x in (module._parameters | module._buffers).items()),
            tuple((key, _plain(x)) for key, x in vars(module).items() if _is_setting(key)),
        )
        for name, module in layer.named_modules()
    )


_MODULE_INTERNALS = {*vars(torch.nn.Module()), "forward", "_kernel_funcs", *_INDEX_ATTRIBUTES}


def _is_setting(attribute: str) -> bool:
    return attribute not in _MODULE_INTERNALS


def _plain(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return item.shape if item.is_meta else (item.shape, item.numpy().tobytes())
    if isinstance(item, list | tuple):
        return tuple(map(_plain, item))
    if isinstance(item, dict):
        return tuple((key, _plain(value)) for key, value in item.items())
    return item if type(item).__hash__ else id(item)


@contextmanager
def _without_index(layer: torch.nn.Module) -> Iterator[None]:
    hidden = [
        (module, name, vars(module).pop(name))
        for module in layer.modules()
        for name in _INDEX_ATTRIBUTES
        if name in vars(module)
    ]
    try:
        yield
    finally:
        for module, name, value in hidden:
            vars(module)[name] = value
