"""A trace graph is a graph under construction: the main graph, or that of one kind of layer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.weight_spec import KERNELS, WeightSpec
from stages.lib.quantize.precision import Role

_DTYPES = {
    torch.float32: ir.DataType.FLOAT,
    torch.int64: ir.DataType.INT64,
    torch.int32: ir.DataType.INT32,
    torch.bool: ir.DataType.BOOL,
}

OWN_ATTENTION = "it computes attention by code of its own, not through transformers' attention interface"
MIXES_TOKENS = (
    "it mixes tokens by a convolution, a recurrence or an index that no kernel here keeps state for"
)


class UntraceableError(Exception):
    """The model's code does something that a static graph cannot."""


class TraceGraph:
    """Knows which graph value each meta tensor stands for.

    A dynamic length is traced as a marker: a prime that divides no size of the model. Any size that a
    marker divides is therefore that multiple of the dynamic length.
    """

    def __init__(self, markers: Mapping[int, str], parameters: Mapping[int, str]) -> None:
        self.op = GraphBuilder()
        self.inputs: list[ir.Value] = []
        self._markers = markers
        self._parameters = parameters
        self._bound: dict[int, tuple[torch.Tensor, ir.Value, int]] = {}
        self._writes: Counter[int] = Counter()
        self._views: dict[int, tuple[torch.Tensor, int, int]] = {}
        self._sources: dict[int, tuple[ir.Value, int, int]] = {}
        self._examples: dict[tuple[int, ...], ir.Value] = {}

    def bind(self, tensor: torch.Tensor, value: ir.Value) -> None:
        """Record that the tensor stands for the value."""
        self._bound[id(tensor)] = (tensor, value, self._writes[_storage(tensor)])
        if tensor.is_complex():
            return
        dtype = onnx_type(tensor.dtype)
        spans = [marker for size in tensor.shape for marker in self._factorise(size)[1]]
        if len(set(spans)) < len(spans):
            raise UntraceableError(OWN_ATTENTION)
        if value.shape is None:
            value.dtype = dtype
            value.shape = ir.Shape([self._spell(size) for size in tensor.shape])
        self._examples.setdefault(tuple(tensor.shape), value)
        for axis, size in enumerate(tensor.shape):
            factor, markers = self._factorise(size)
            if len(markers) == 1:
                self._sources.setdefault(markers[0], (value, axis, factor))

    def note_view(self, view: torch.Tensor, base: torch.Tensor, axis: int, start: int) -> None:
        """Say that `view` is a run of `base` along an axis, so that a write into it can be followed."""
        self._views[id(view)] = (base, axis, start)

    def write(self, tensor: torch.Tensor, value: ir.Value) -> None:
        """Bind a tensor that changed in place, and those that it is a run of. Other views become stale."""
        changed = [(tensor, value)]
        while id(tensor) in self._views:
            base, axis, start = self._views[id(tensor)]
            stop, old = start + tensor.shape[axis], self.get(base)
            before = [self.op.cut(old, axis, 0, start)] if start else []
            after = [self.op.cut(old, axis, stop)] if stop < base.shape[axis] else []
            value = self.op.Concat(*before, value, *after, axis=axis) if before or after else value
            changed.append((tensor := base, value))
        self._writes[_storage(tensor)] += 1
        for pair in changed:
            self.bind(*pair)

    def is_traced(self, tensor: torch.Tensor) -> bool:
        """Return whether the tensor's contents are unknown until the graph runs."""
        return tensor.is_meta or id(tensor) in self._bound

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._parameters

    def is_dynamic(self, size: int) -> bool:
        """Return whether the size depends on the batch or the length."""
        return bool(self._factorise(size)[1])

    def get(self, item: Any, dtype: torch.dtype | None = None) -> ir.Value:
        """Return the graph value of a tensor or number, as `dtype` if one is given."""
        if not isinstance(item, torch.Tensor):
            return self.op.value(np.asarray(item, onnx_type(dtype or torch.float32).numpy()))
        if not self.is_traced(item):
            return self.op.value(item.to(dtype or item.dtype).contiguous().numpy())
        if item.is_complex():
            raise UntraceableError("it computes with complex numbers")
        value = self.weight(item) if self.is_parameter(item) else self.stored(item)
        return value if dtype is None or dtype == item.dtype else self.op.Cast(value, to=onnx_type(dtype))

    def stored(self, tensor: torch.Tensor) -> ir.Value:
        """Return the value that was bound to a tensor."""
        if id(tensor) not in self._bound:
            raise UntraceableError("a layer uses a tensor that is neither its argument nor its parameter")
        _, value, writes = self._bound[id(tensor)]
        if writes != self._writes[_storage(tensor)]:
            raise UntraceableError("it writes into part of a tensor in place")
        return value

    def weight(
        self,
        parameter: torch.Tensor,
        role: Role = "vector",
        *,
        transposed: bool = False,
        shape: Sequence[int] = (),
    ) -> ir.Value:
        """Add a `Weight` node for a parameter, and return its value."""
        if not parameter.is_floating_point():
            raise UntraceableError(f"{self.name(parameter)} is a stored table of integers")
        shape = tuple(shape or parameter.shape)
        if transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
        return weight_node(self.op, WeightSpec((self.name(parameter),), shape, role, transposed))

    def name(self, parameter: torch.Tensor) -> str:
        return self._parameters[id(parameter)]

    def sizes(self, sizes: Sequence[int]) -> ir.Value:
        """Return the sizes as a tensor, with the dynamic ones read from the shape of an earlier value."""
        if not any(map(self.is_dynamic, sizes)):
            return self.op.value(np.asarray(sizes, np.int64))
        if (example := self._examples.get(tuple(sizes))) is not None:
            return self.op.Shape(example)
        return self.op.Concat(*map(self._size, sizes), axis=0)

    def reshape(self, x: torch.Tensor, shape: Sequence[int]) -> ir.Value:
        """Return the value of `x` in a new shape, using a constant target where there is one."""
        if tuple(shape) == tuple(x.shape):
            return self.get(x)
        kept = [axis < x.ndim and size == x.shape[axis] for axis, size in enumerate(shape)]
        target = [
            0 if same and self.is_dynamic(size) else size for same, size in zip(kept, shape, strict=True)
        ]
        if sum(map(self.is_dynamic, target)) == 1:
            target = [-1 if self.is_dynamic(size) else size for size in target]
        return self.op.Reshape(self.get(x), self.sizes(target))

    def _size(self, size: int) -> ir.Value:
        factor, markers = self._factorise(size)
        terms = [self._length(marker) for marker in markers]
        if factor != 1 or not terms:
            terms.append(self.op.value([factor]))
        product = terms[0]
        for term in terms[1:]:
            product = self.op.Mul(product, term)
        return product

    def _length(self, marker: int) -> ir.Value:
        value, axis, factor = self._sources[marker]
        length = self.op.dim(value, axis)
        return length if factor == 1 else self.op.Div(length, [factor])

    def _factorise(self, size: int) -> tuple[int, list[int]]:
        """Return the size's constant factor, and the markers that multiply it."""
        found = []
        for marker in self._markers:
            # Far larger numbers are not sizes, but ways to say "to the end".
            while 0 < abs(size) < 2**48 and size % marker == 0:
                size //= marker
                found.append(marker)
        return size, found

    def _spell(self, size: int) -> int | str:
        factor, markers = self._factorise(size)
        names = [self._markers[marker] for marker in markers]
        return "*".join([str(factor)] * (factor != 1) + names) if names else size


def onnx_type(dtype: torch.dtype) -> ir.DataType:
    """Return the ONNX type of a torch type, or refuse one that the targets lack."""
    if dtype not in _DTYPES:
        raise UntraceableError(f"it computes in {dtype}")
    return _DTYPES[dtype]


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def weight_node(op: GraphBuilder, spec: WeightSpec) -> ir.Value:
    """Add a `Weight` node, which names a weight without holding it."""
    value = op.Weight(domain=KERNELS, spec=spec.encode().decode())
    value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(spec.shape)
    return value


def weight_spec_of(value: ir.Value | None) -> WeightSpec | None:
    """Return the weight that a value is, or None if it is no weight."""
    node = value.producer() if value is not None else None
    if node is None or node.op_type != "Weight":
        return None
    return WeightSpec.parse(node.attributes["spec"].as_string())
