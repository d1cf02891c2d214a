"""Checks single nodes against the compiler's limits. A rule passes if the graph omits what it needs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import onnx

from stages.lib.targets.ai100.graph.operators import FP16_MAX, KNOWN, KNOWN_RANK


class Source(IntEnum):
    """Says what a value is computed from. A node's outputs take the highest of its inputs' sources."""

    CONSTANT = 0
    """The value comes from literals and shapes, which a specialization fixes."""
    ARGUMENT = 1
    """The value is such a constant, but was passed into a function."""
    WEIGHT = 2
    DATA = 3


@dataclass(frozen=True)
class KnownValue:
    """Holds what is known of a value at compile time."""

    source: Source
    rank: int | None = None
    integers: tuple[int, ...] | None = None
    is_integer: bool = False


Rule = Callable[[Sequence[KnownValue], Mapping[str, Any]], Iterator[str]]


def tensor_faults(tensor: onnx.TensorProto) -> Iterator[str]:
    if tensor.data_type == onnx.TensorProto.BFLOAT16:
        yield "is bfloat16, which the card does not take in an fp16 program"
    elif tensor.data_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE) and not tensor.external_data:
        yield from _overflows(onnx.numpy_helper.to_array(tensor))


def _overflows(values: Any) -> Iterator[str]:
    """Describe a finite value that fp16 cannot hold. Infinities are intended, and survive the conversion."""
    values = np.asarray(values)
    if (largest := np.abs(values[np.isfinite(values)]).max(initial=0)) > FP16_MAX:
        yield f"holds {largest:g}, and fp16 ends at {FP16_MAX}"


def _constant(inputs: Sequence[KnownValue], attributes: Mapping[str, Any]) -> Iterator[str]:
    if "value" in attributes:
        yield from tensor_faults(attributes["value"])
    yield from _overflows(attributes.get("value_float", attributes.get("value_floats", 0.0)))


def _cast(inputs: Sequence[KnownValue], attributes: Mapping[str, Any]) -> Iterator[str]:
    if attributes.get("to") == onnx.TensorProto.BFLOAT16:
        yield "casts to bfloat16, which the card does not take in an fp16 program"


def _matmul(inputs: Sequence[KnownValue], attributes: Mapping[str, Any]) -> Iterator[str]:
    if inputs[0].source is Source.WEIGHT and inputs[1].source is Source.DATA:
        yield "has its weight as the first operand, and the compiler packs only the second"


def _einsum(inputs: Sequence[KnownValue], attributes: Mapping[str, Any]) -> Iterator[str]:
    terms = attributes.get("equation", b"").decode().replace(" ", "").partition("->")[0].split(",")
    if len(inputs) > 2:
        yield "has more than two operands"
    if any("..." in term for term in terms):
        yield "broadcasts with an ellipsis"
    elif any(len(set(term)) < len(term) for term in terms):
        yield "takes a diagonal"


def _last_axis(inputs: Sequence[KnownValue], attributes: Mapping[str, Any]) -> Iterator[str]:
    axis, rank = attributes.get("axis", -1), inputs[0].rank
    if axis < -1 or (axis >= 0 and rank is not None and axis != rank - 1):
        yield f"works on axis {axis}, and only the last is supported"


def _cumsum(inputs: Sequence[KnownValue], attributes: Mapping[str, Any]) -> Iterator[str]:
    for axis in inputs[1].integers or ():
        if (axis + (inputs[0].rank or 0) if axis < 0 else axis) > 2:
            yield f"works on axis {axis}, and only axes 0 to 2 are supported"


def _scatter_elements(inputs: Sequence[KnownValue], attributes: Mapping[str, Any]) -> Iterator[str]:
    if inputs[0].rank not in (2, None):
        yield f"works on {inputs[0].rank} dimensions, and only 2 are supported"


def _scatter_nd(inputs: Sequence[KnownValue], attributes: Mapping[str, Any]) -> Iterator[str]:
    if inputs[1].rank not in (2, 3, 4, None):
        yield f"has indices of {inputs[1].rank} dimensions, and only 2 to 4 are supported"


def _pad(inputs: Sequence[KnownValue], attributes: Mapping[str, Any]) -> Iterator[str]:
    if attributes.get("mode", b"constant") != b"constant":
        yield "does not pad with a constant"
    if min(inputs[1].integers or (0,)) < 0:
        yield "pads by a negative amount"


def _conv(inputs: Sequence[KnownValue], attributes: Mapping[str, Any]) -> Iterator[str]:
    if len(dilations := attributes.get("dilations", ())) == 3 and max(dilations) > 1:
        yield "is a dilated 3-D convolution"


def unproven_forms(op: str, inputs: Sequence[KnownValue], attributes: Mapping[str, Any]) -> Iterator[str]:
    """Name each way in which a node that the compiler should take differs from those that it is known to."""
    if op not in KNOWN:
        yield op
    if op == "Div" and inputs[0].is_integer and max(each.source for each in inputs) is Source.DATA:
        yield "Div on integer data"
    axes = inputs[1].integers if op == "Reshape" else attributes.get("perm")
    if len(axes or ()) > KNOWN_RANK:
        yield f"a tensor of more than {KNOWN_RANK} axes"


FP16_RULES: dict[str, Rule] = {"Cast": _cast, "Constant": _constant, "ConstantOfShape": _constant}
"""These, and `tensor_faults`, hold for a graph that the compiler converts to fp16."""
RULES: dict[str, Rule] = {
    "Conv": _conv,
    "CumSum": _cumsum,
    "Einsum": _einsum,
    "LogSoftmax": _last_axis,
    "MatMul": _matmul,
    "Pad": _pad,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TopK": _last_axis,
}
