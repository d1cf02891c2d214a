"""Traces each kind of layer once, and leaves a `Layer` node in the main graph for every layer."""

from collections import ChainMap
from collections.abc import Hashable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree

from stages.lib.tracing.trace_graph import TraceGraph
from stages.lib.tracing.tracer import Tracer

_INDEX_ATTRIBUTES = ("layer_idx", "layer_index", "layer_id", "layer_number", "layer_num")


@dataclass(frozen=True)
class DecoderLayer:
    """One layer of the model's stack, with the prefix of its parameters' names."""

    module: torch.nn.Module
    prefix: str
    index: int
    structure: int
    """This number is equal for layers whose modules and plain attributes agree."""


def describe_layers(model: torch.nn.Module, stack: torch.nn.ModuleList) -> list[DecoderLayer]:
    """Return the layers of the stack, numbered so that those of equal structure can be told."""
    prefix = next(name for name, module in model.named_modules() if module is stack)
    structures: dict[Any, int] = {}
    return [
        DecoderLayer(
            module, f"{prefix}.{index}", index, structures.setdefault(_describe(module), len(structures))
        )
        for index, module in enumerate(stack)
    ]


@dataclass(frozen=True)
class LayerKind:
    """The traced graph that all the layers of one kind share."""

    graph: ir.Graph
    results: Any
    """What the layer's forward returned, and what it left for later layers in a mapping that it was given."""


class LayerStack:
    """Intercepts the layers' calls. Two layers are one kind if their structures and arguments agree.

    A layer's own index is left out of that, and is hidden from its code to prove that it does not matter.
    """

    def __init__(self, tracer: Tracer, layers: Sequence[DecoderLayer]) -> None:
        self._tracer = tracer
        self._kinds: dict[Any, LayerKind] = {}
        for layer in layers:
            layer.module.forward = partial(self._call, layer)

    @property
    def graphs(self) -> list[ir.Graph]:
        return [kind.graph for kind in self._kinds.values()]

    def _call(self, layer: DecoderLayer, /, *args: Any, **kwargs: Any) -> Any:
        tracer = self._tracer
        mappings = {name: mapping for name, mapping in kwargs.items() if isinstance(mapping, MutableMapping)}
        leaves, layout = pytree.tree_flatten(
            (args, kwargs, {name: dict(kwargs.pop(name)) for name in mappings})
        )
        with tracer.paused():
            signature: Any = (layer.structure, str(layout), tuple(map(self._describe_argument, leaves)))
        if signature not in self._kinds:
            try:
                with _without_index(layer.module):
                    self._kinds[signature] = self._trace(layer, leaves, layout)
            except (AttributeError, TypeError):
                signature = (signature, layer.index)
                self._kinds[signature] = self._trace(layer, leaves, layout)
        kind = self._kinds[signature]
        values = tracer.kernel(
            "Layer",
            *filter(self._is_traced, leaves),
            kind=kind.graph.name,
            prefix=layer.prefix,
            index=layer.index,
            outputs=len(kind.graph.outputs),
        )
        given = iter(values)
        results, written = pytree.tree_map_only(
            torch.Tensor, lambda t: tracer.tensor(next(given), t.shape, t.dtype), kind.results
        )
        for name, entries in written.items():
            mappings[name].update(entries)
        return results

    def _trace(self, layer: DecoderLayer, leaves: list[Any], layout: Any) -> LayerKind:
        tracer, main, prefix = self._tracer, self._tracer.graph, layer.prefix
        traced = [self._is_traced(leaf) for leaf in leaves]
        names = {
            key: name.removeprefix(prefix) if name.startswith(f"{prefix}.") else name
            for key, name in tracer.names.items()
        }
        tracer.graph = graph = TraceGraph(tracer.markers, names)
        try:
            inner = [
                tracer.input(f"input_{index}", leaf.shape, leaf.dtype) if traced[index] else leaf
                for index, leaf in enumerate(leaves)
            ]
            args, kwargs, read = pytree.tree_unflatten(inner, layout)
            mappings = {name: ChainMap({}, entries) for name, entries in read.items()}
            results = (
                type(layer.module).forward(layer.module, *args, **kwargs, **mappings),
                {name: mapping.maps[0] for name, mapping in mappings.items()},
            )
            with tracer.paused():
                outputs = [graph.get(x) for x in pytree.tree_leaves(results) if isinstance(x, torch.Tensor)]
        finally:
            tracer.graph = main
        return LayerKind(graph.op.graph(graph.inputs, outputs, f"Layer{len(self._kinds)}"), results)

    def _is_traced(self, leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and self._tracer.graph.is_traced(leaf)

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
    """Return a hashable value that is equal for equal settings."""
    if isinstance(item, torch.Tensor):
        return item.shape if item.is_meta else (item.shape, item.numpy().tobytes())
    if isinstance(item, list | tuple):
        return tuple(map(_plain, item))
    if isinstance(item, dict):
        return tuple((key, _plain(value)) for key, value in item.items())
    if isinstance(item, partial):
        return _plain((item.func, item.args, item.keywords))
    return item if isinstance(item, Hashable) else id(item)


class _HiddenIndex:
    """Takes the place of a layer's index. It can be passed on, but any use of its value raises TypeError."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("the layer's index is hidden")

    __bool__ = __eq__ = __format__ = __hash__ = __str__ = _refuse


@contextmanager
def _without_index(layer: torch.nn.Module) -> Iterator[None]:
    """Hide the layer's index from its own code, which then raises an error if it needs it."""
    hidden = [
        (module, name, vars(module)[name])
        for module in layer.modules()
        for name in _INDEX_ATTRIBUTES
        if vars(module).get(name) is not None
    ]
    for module, name, _ in hidden:
        vars(module)[name] = _HiddenIndex()
    try:
        yield
    finally:
        for module, name, value in hidden:
            vars(module)[name] = value
