"""Folds what surrounds a product, a norm or attention into it, in a layer that is not yet lowered."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from stages.lib.ir.builder import GraphBuilder, attributes, constant
from stages.lib.ir.patterns import Bindings, Pattern, matches, prune, replace
from stages.lib.targets.cpu.stock.attention import common_width

_SILU = ("Mul", "gate", ("Sigmoid", "gate"))
_GATE = 2
_NORM, _RESIDUAL = 3, 4
_COS, _SIN = 4, 5
"""These are the places of the inputs that fusing gives to RmsNorm, to Linear and to attention."""


def _fuse_gates(graph: ir.Graph) -> None:
    for result, bound in _find(graph, ("Mul", "gated", _SILU)):
        gate, gated = bound["gate"], bound["gated"]
        if (norm := _only_for_this(gated, "RmsNorm")) and gate.shape == gated.shape is not None:
            _amend(norm, {_GATE: gate})
            replace(result, gated)
        elif (split := _split_of(gate)) and list(split.outputs) == [gate, gated]:
            is_halved = 2 * _offset(gated) == _sizes(split).sum()
            is_private = len(gate.uses()) == 2 and len(gated.uses()) == 1
            if is_halved and is_private and (linear := _only_for_this(split.inputs[0], "Linear")):
                _amend(linear, {}, gated=1, alpha=1.0)
                linear.outputs[0].shape = result.shape
                replace(result, linear.outputs[0])
    _tidy(graph)


def _fuse_norms(graph: ir.Graph) -> None:
    """Let each product normalise its own input, if only products read the norm."""
    for normed, bound in _find(graph, ("RmsNorm", "x", "weight")):
        if all(reader.op_type == "Linear" and index == 0 for reader, index in normed.uses()):
            for linear, _ in normed.uses():
                _amend(linear, {0: bound["x"], _NORM: bound["weight"]}, **attributes(normed.producer()))
    _tidy(graph)


def _fuse_residuals(graph: ir.Graph) -> None:
    """Add the residual as the product is written. The operator does not broadcast."""
    for term in ("product", ("Mul", "product", "scale")):
        for total, bound in _find(graph, ("Add", "residual", term)):
            product, residual = bound["product"], bound["residual"]
            scale = constant(bound["scale"]) if "scale" in bound else None
            # The hidden state comes in with no shape on record.
            is_whole = residual is graph.inputs[0] or residual.shape == total.shape
            if total.shape is None or product.shape != total.shape or not is_whole:
                continue
            if "scale" in bound and (scale is None or scale.size != 1):
                continue
            if (linear := _only_for_this(product, "Linear")) and _is_only_term(product, total):
                _amend(linear, {_RESIDUAL: residual}, scale=1.0 if scale is None else float(scale.item()))
                replace(total, product)
                prune(graph)
    _tidy(graph)


def _is_only_term(product: Any, total: ir.Value) -> bool:
    """Say whether a product has no residual yet, and reaches nothing but the sum."""
    [(reader, _)] = product.uses()
    linear = product.producer()
    return len(linear.inputs) <= _RESIDUAL and (
        reader is total.producer() or len(reader.outputs[0].uses()) == 1
    )


def _fuse_attention(graph: ir.Graph) -> None:
    """Let attention rotate its queries and keys, and read them where their product wrote them."""
    for node in [
        node for node in graph if node.op_type in ("Attention", "ChunkedAttention", "LookaheadAttention")
    ]:
        settings = attributes(node)
        widths = settings["key_width"], settings["value_width"]
        if widths != (common_width(*widths),) * 2:
            continue
        query, key = (_rotation(x) for x in node.inputs[:2])
        if query and key and query[1:] == key[1:] and query[3] == widths[0]:
            _amend(node, {0: query[0], 1: key[0], _COS: query[1], _SIN: query[2]}, turned=query[4])
        _read_in_place(node)
    _tidy(graph)


def fuse_text_attention(graph: ir.Graph) -> None:
    """Let attention within texts read its inputs where their product wrote them."""
    for node in [node for node in graph if node.op_type == "TextAttention"]:
        query: Any = node.inputs[0]
        _amend(node, {}, key_width=query.shape[-1] // attributes(node)["heads"])
        _read_in_place(node)
    _tidy(graph)


def _read_in_place(attention: ir.Node) -> None:
    for index, name in enumerate(("query", "key", "value")):
        if split := _split_of(x := attention.inputs[index]):
            _amend(attention, {index: split.inputs[0]}, **{f"{name}_offset": _offset(x)})


def _localise_shapes(graph: ir.Graph) -> None:
    """Copy each shape from the latest value that has it, so that an MLP reads nothing but its own input."""
    latest: dict[str, ir.Value] = {}
    for node in list(graph):
        like = latest.get(str(node.outputs[0].shape))
        if like and any(matches(("Reshape", "x", ("Shape", "earlier")), node.outputs[0])):
            op = GraphBuilder(f"{node.name}/")
            node.replace_input_with(1, op.Shape(like))
            graph.insert_before(node, op.nodes)
        latest |= {str(value.shape): value for value in node.outputs if value.shape is not None}
    _tidy(graph)


def _mark_last_axes(graph: ir.Graph) -> None:
    """Write a router's last axis as -1, by which a plan knows it once the shapes are gone."""
    for node in graph:
        shape = node.outputs[0].shape
        if node.op_type in ("Softmax", "TopK") and shape and attributes(node).get("axis") == len(shape) - 1:
            _amend(node, {}, axis=-1)


FUSIONS = (_fuse_gates, _fuse_norms, _fuse_residuals, _fuse_attention, _localise_shapes, _mark_last_axes)


def _find(graph: ir.Graph, pattern: Pattern) -> Iterator[tuple[Any, Bindings]]:
    """Yield each value that fits the pattern, in every way in which it does, until it has been replaced."""
    for value in [node.outputs[0] for node in graph]:
        for bound in list(matches(pattern, value)):
            if value.uses() or value.is_graph_output():
                yield value, bound


def _only_for_this(value: Any, op_type: str) -> ir.Node | None:
    """Return the node that gives the value, if it has that type and the value has just one reader."""
    node = value.producer()
    is_private = len(value.uses()) == 1 and not value.is_graph_output()
    return node if node is not None and node.op_type == op_type and is_private else None


def _rotation(value: Any) -> tuple[Any, ...] | None:
    """Return what was rotated, the cos and sin, the width of a head, and its columns that turn."""
    if (node := value.producer()) is None or node.op_type != "Rotate":
        return None
    settings = attributes(node)
    return *node.inputs, settings["width"], settings.get("turned") or settings["width"]


def _split_of(value: Any) -> ir.Node | None:
    """Return the Split that gives the value, if it cuts the last axis into known sizes."""
    node = value.producer()
    is_split = node is not None and node.op_type == "Split" and attributes(node)["axis"] == -1
    return node if is_split and _sizes(node) is not None else None


def _sizes(split: ir.Node) -> Any:
    return constant(split.inputs[1])


def _offset(part: Any) -> int:
    return int(_sizes(part.producer())[: part.index()].sum())


def _amend(node: ir.Node, inputs: dict[int, Any], **settings: Any) -> None:
    node.resize_inputs(max([len(node.inputs), *(index + 1 for index in inputs)]))
    for index, value in inputs.items():
        node.replace_input_with(index, value)
    for attribute in ir.convenience.convert_attributes(settings):
        node.attributes.add(attribute)


def _tidy(graph: ir.Graph) -> None:
    prune(graph)
    graph.sort()
