"""ATen operators as ONNX, using only what every target supports.

A translation takes the operator's own arguments. One that is missing here is decomposed by torch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from stages.graph.builder import END, Builder
from stages.graph.recipe import KERNELS
from stages.transform.frame import DTYPES, Frame, UntraceableError
from stages.transform.roles import linear_role


@dataclass(frozen=True)
class Call:
    frame: Frame
    outputs: Sequence[Tensor]

    @property
    def op(self) -> Builder:
        return self.frame.op

    @property
    def out(self) -> Tensor:
        return self.outputs[0]

    def get(self, item: Any) -> ir.Value:
        """An operand, promoted to the result's type."""
        return self.frame.get(item, self.out.dtype)


Translation = Callable[..., Any]
OPERATORS: dict[str, Translation] = {}
SIZED = {"arange", "expand", "full", "zeros", "ones", "new_zeros", "new_ones", "new_full", "repeat"}
"""Operators that make a dynamic result from known tensors, given a dynamic size."""


def translates(names: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        OPERATORS.update(dict.fromkeys(names.split(), translation))
        return translation

    return register


# Elementwise


def _direct(op_type: str) -> Translation:
    return lambda c, *operands: c.op.emit(op_type, *map(c.get, operands))


def _comparison(op_type: str) -> Translation:
    def translate(c: Call, a: Tensor, b: Any) -> ir.Value:
        dtype = torch.result_type(a, b)
        return c.op.emit(op_type, c.frame.get(a, dtype), c.frame.get(b, dtype))

    return translate


for _name in (
    "Abs",
    "Neg",
    "Exp",
    "Log",
    "Sqrt",
    "Sin",
    "Cos",
    "Tanh",
    "Sigmoid",
    "Relu",
    "Erf",
    "Floor",
    "Mul",
):
    OPERATORS[_name.lower()] = _direct(_name)
OPERATORS |= {"maximum": _direct("Max"), "minimum": _direct("Min"), "pow": _direct("Pow")}
OPERATORS |= {"clamp_min": _direct("Max"), "clamp_max": _direct("Min")}
OPERATORS |= {"logical_not": _direct("Not"), "logical_and": _direct("And"), "logical_or": _direct("Or")}
OPERATORS |= {"eq": _comparison("Equal"), "gt": _comparison("Greater"), "lt": _comparison("Less")}
OPERATORS |= {"ge": _comparison("GreaterOrEqual"), "le": _comparison("LessOrEqual")}


@translates("ne")
def _ne(c: Call, a: Tensor, b: Any) -> ir.Value:
    return c.op.Not(OPERATORS["eq"](c, a, b))


@translates("bitwise_not")
def _invert(c: Call, x: Tensor) -> ir.Value:
    if x.dtype != torch.bool:
        raise UntraceableError("it inverts the bits of integers")
    return c.op.Not(c.get(x))


def _scaled(c: Call, x: Any, alpha: float) -> ir.Value:
    return c.get(x) if alpha == 1 else c.op.Mul(c.get(x), c.get(alpha))


@translates("add")
def _add(c: Call, a: Tensor, b: Any, alpha: float = 1) -> ir.Value:
    return c.op.Add(c.get(a), _scaled(c, b, alpha))


@translates("sub")
def _sub(c: Call, a: Tensor, b: Any, alpha: float = 1) -> ir.Value:
    return c.op.Sub(c.get(a), _scaled(c, b, alpha))


@translates("rsub")
def _rsub(c: Call, a: Tensor, b: Any, alpha: float = 1) -> ir.Value:
    return _sub(c, b, a, alpha)


@translates("div true_divide")
def _div(c: Call, a: Tensor, b: Any, rounding_mode: str | None = None) -> ir.Value:
    if rounding_mode is not None:
        raise UntraceableError("it divides with rounding")
    return c.op.Div(c.get(a), c.get(b))


@translates("reciprocal")
def _reciprocal(c: Call, x: Tensor) -> ir.Value:
    return c.op.Div(1.0, c.get(x))


@translates("rsqrt")
def _rsqrt(c: Call, x: Tensor) -> ir.Value:
    return c.op.Div(1.0, c.op.Sqrt(c.get(x)))


@translates("square")
def _square(c: Call, x: Tensor) -> ir.Value:
    return c.op.Pow(c.get(x), c.get(2))


@translates("silu")
def _silu(c: Call, x: Tensor) -> ir.Value:
    return c.op.silu(c.get(x))


@translates("gelu")
def _gelu(c: Call, x: Tensor, approximate: str = "none") -> ir.Value:
    return c.op.Gelu(c.get(x), domain=KERNELS, tanh=int(approximate == "tanh"))


@translates("softplus")
def _softplus(c: Call, x: Tensor, beta: float = 1, threshold: float = 20) -> ir.Value:
    result = c.op.Softplus(_scaled(c, x, beta))
    return result if beta == 1 else c.op.Div(result, float(beta))


@translates("clamp clip")
def _clamp(c: Call, x: Tensor, min: Any = None, max: Any = None) -> ir.Value:
    result = c.get(x) if min is None else c.op.Max(c.get(x), c.get(min))
    return result if max is None else c.op.Min(result, c.get(max))


@translates("where")
def _where(c: Call, condition: Tensor, a: Any, b: Any) -> ir.Value:
    return c.op.Where(c.frame.get(condition), c.get(a), c.get(b))


@translates("masked_fill")
def _masked_fill(c: Call, x: Tensor, mask: Tensor, fill: Any) -> ir.Value:
    return _where(c, mask, fill, x)


@translates("to to_copy type_as contiguous clone detach alias dropout lift_fresh")
def _same(c: Call, x: Tensor, *_: Any, **__: Any) -> ir.Value:
    return c.get(x)


# Shapes


@translates("view reshape unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as")
def _reshape(c: Call, x: Tensor, *_: Any) -> ir.Value:
    return c.frame.reshape(x, c.out.shape)


@translates("expand expand_as")
def _expand(c: Call, x: Tensor, *_: Any, **__: Any) -> ir.Value:
    before = (1,) * (c.out.ndim - x.ndim) + tuple(x.shape)
    grown = [1 if old == new else new for old, new in zip(before, c.out.shape, strict=True)]
    return c.get(x) if x.shape == c.out.shape else c.op.Expand(c.get(x), c.frame.sizes(grown))


@translates("repeat")
def _repeat(c: Call, x: Tensor, repeats: Sequence[int]) -> ir.Value:
    padded = (1,) * (len(repeats) - x.ndim) + tuple(x.shape)
    return c.op.Tile(c.frame.reshape(x, padded), c.frame.sizes(repeats))


@translates("permute")
def _permute(c: Call, x: Tensor, dims: Sequence[int]) -> ir.Value:
    return c.op.Transpose(c.get(x), perm=[dim % x.ndim for dim in dims])


@translates("transpose t")
def _transpose(c: Call, x: Tensor, a: int = 0, b: int = -1) -> ir.Value:
    order = list(range(x.ndim))
    order[a], order[b] = order[b], order[a]
    return _permute(c, x, order)


@translates("slice")
def _slice(
    c: Call, x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> ir.Value:
    if x.shape == c.out.shape:
        return c.get(x)
    bounds = c.frame.sizes([start or 0]), c.frame.sizes([END if end is None else min(end, END)])
    return c.op.Slice(c.get(x), *bounds, [dim % x.ndim], [step])


@translates("select")
def _select(c: Call, x: Tensor, dim: int, index: int) -> ir.Value:
    return c.op.Gather(c.get(x), index, axis=dim)


@translates("split split_with_sizes chunk")
def _split(c: Call, x: Tensor, _: Any, dim: int = 0) -> Sequence[ir.Value]:
    sizes = c.frame.sizes([part.shape[dim] for part in c.outputs])
    return c.op.Split(c.get(x), sizes, axis=dim, outputs=len(c.outputs))


@translates("unbind")
def _unbind(c: Call, x: Tensor, dim: int = 0) -> Sequence[ir.Value]:
    return [_select(c, x, dim, index) for index in range(x.shape[dim])]


@translates("cat")
def _cat(c: Call, tensors: Sequence[Tensor], dim: int = 0) -> ir.Value:
    parts = [c.get(tensor) for tensor in tensors if tensor.numel()]
    return parts[0] if len(parts) == 1 else c.op.Concat(*parts, axis=dim % c.out.ndim)


@translates("stack")
def _stack(c: Call, tensors: Sequence[Tensor], dim: int = 0) -> ir.Value:
    return c.op.Concat(*(c.op.Unsqueeze(c.get(tensor), [dim]) for tensor in tensors), axis=dim)


@translates("constant_pad_nd")
def _pad(c: Call, x: Tensor, pad: Sequence[int], value: float = 0) -> ir.Value:
    amounts = [*pad, *[0] * (2 * x.ndim - len(pad))]
    return c.op.Pad(c.get(x), amounts[-2::-2] + amounts[::-2], c.get(value))


def _filled(c: Call, value: Any) -> ir.Value:
    return c.op.Expand(c.get(value), c.frame.sizes(c.out.shape))


translates("zeros zeros_like new_zeros")(lambda c, *_, **__: _filled(c, 0))
translates("ones ones_like new_ones")(lambda c, *_, **__: _filled(c, 1))
translates("full full_like new_full")(lambda c, *args, **_: _filled(c, args[-1]))


@translates("arange")
def _arange(c: Call, *bounds: int, **_: Any) -> ir.Value:
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    limits = (c.op.Squeeze(c.frame.sizes([bound]), [0]) for bound in (start, stop))
    return c.op.Cast(c.op.Range(*limits, step), to=DTYPES[c.out.dtype])


# Indexing


@translates("embedding")
def _embedding(c: Call, table: Tensor, ids: Tensor, *_: Any) -> ir.Value:
    if not c.frame.is_parameter(table):
        return c.op.Gather(c.get(table), c.frame.get(ids))
    return c.op.Embedding(c.frame.get(ids), c.frame.weight(table, "embedding"), domain=KERNELS)


@translates("index_select")
def _index_select(c: Call, x: Tensor, dim: int, index: Tensor) -> ir.Value:
    return c.op.Gather(c.get(x), c.frame.get(index), axis=dim)


@translates("index")
def _index(c: Call, x: Tensor, indices: Sequence[Tensor | None]) -> ir.Value:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1:
        raise UntraceableError("it indexes a tensor with several tensors at once")
    return _index_select(c, x, *given[0])


@translates("gather")
def _gather(c: Call, x: Tensor, dim: int, index: Tensor) -> ir.Value:
    return c.op.GatherElements(c.get(x), c.frame.get(index), axis=dim)


@translates("scatter")
def _scatter(c: Call, x: Tensor, dim: int, index: Tensor, source: Any) -> ir.Value:
    updates = c.op.Expand(c.get(source), c.frame.sizes(index.shape))
    return c.op.ScatterElements(c.get(x), c.frame.get(index), updates, axis=dim)


@translates("topk")
def _topk(c: Call, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return c.op.TopK(c.frame.get(x), [k], axis=dim, largest=int(largest), outputs=2)


# Reductions and products


def _axes(x: Tensor, dims: Sequence[int] | None) -> list[int]:
    return [dim % x.ndim for dim in dims or range(x.ndim)]


@translates("mean")
def _mean(c: Call, x: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, **_: Any) -> ir.Value:
    return c.op.ReduceMean(c.get(x), axes=_axes(x, dims), keepdims=int(keepdim))


@translates("amax")
def _amax(c: Call, x: Tensor, dims: Sequence[int] = (), keepdim: bool = False) -> ir.Value:
    return c.op.ReduceMax(c.get(x), axes=_axes(x, dims), keepdims=int(keepdim))


@translates("sum")
def _sum(c: Call, x: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, **_: Any) -> ir.Value:
    return c.op.Sum(c.get(x), domain=KERNELS, rank=x.ndim, axes=_axes(x, dims), keepdims=int(keepdim))


@translates("linalg_vector_norm")
def _norm(
    c: Call, x: Tensor, order: float = 2, dims: Sequence[int] | None = None, keepdim: bool = False, **_: Any
) -> ir.Value:
    if order == 2:
        return c.op.ReduceL2(c.get(x), axes=_axes(x, dims), keepdims=int(keepdim))
    if order != 1:
        raise UntraceableError(f"it takes a norm of order {order}")
    return c.op.Sum(
        c.op.Abs(c.get(x)), domain=KERNELS, rank=x.ndim, axes=_axes(x, dims), keepdims=int(keepdim)
    )


@translates("softmax")
def _softmax(c: Call, x: Tensor, dim: int, *_: Any, **__: Any) -> ir.Value:
    return c.op.Softmax(c.get(x), axis=dim)


@translates("layer_norm")
def _layer_norm(
    c: Call, x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> ir.Value:
    scale = np.ones(shape, np.float32) if weight is None else c.get(weight)
    shift = [] if bias is None else [c.get(bias)]
    return c.op.LayerNormalization(c.get(x), scale, *shift, axis=-len(shape), epsilon=eps)


@translates("rms_norm")
def _rms_norm(
    c: Call, x: Tensor, shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> ir.Value:
    if len(shape) != 1:
        raise UntraceableError("it has an RMS norm over several axes")
    scale = np.ones(shape, np.float32) if weight is None else c.get(weight)
    return c.op.RmsNorm(c.get(x), scale, domain=KERNELS, epsilon=eps or torch.finfo(torch.float32).eps)


def _project(c: Call, x: Tensor, weight: Tensor, bias: Tensor | None, *, transposed: bool) -> ir.Value:
    if c.frame.is_parameter(weight) and weight.ndim == 2 and (bias is None or c.frame.is_parameter(bias)):
        matrix = c.frame.weight(weight, linear_role(c.frame.name(weight)), transposed=transposed)
        return c.op.Linear(c.get(x), matrix, *([] if bias is None else [c.get(bias)]), domain=KERNELS)
    product = c.op.MatMul(c.get(x), c.get(weight) if transposed else c.op.Transpose(c.get(weight)))
    return product if bias is None else c.op.Add(product, c.get(bias))


@translates("linear")
def _linear(c: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> ir.Value:
    return _project(c, x, weight, bias, transposed=False)


@translates("matmul mm bmm")
def _matmul(c: Call, a: Tensor, b: Tensor) -> ir.Value:
    return _project(c, a, b, None, transposed=True)


@translates("addmm")
def _addmm(c: Call, bias: Tensor, a: Tensor, b: Tensor) -> ir.Value:
    return _project(c, a, b, bias, transposed=True)


@translates("conv3d")
def _patch_projection(c: Call, x: Tensor, weight: Tensor, bias: Tensor, *_: Any) -> ir.Value:
    if x.shape[1:] != weight.shape[1:]:
        raise UntraceableError("it has a 3-D convolution that is more than a projection of patches")
    flat = (len(weight), math.prod(weight.shape[1:]))
    patches = c.frame.reshape(x, (len(x), flat[1]))
    projected = c.op.Linear(
        patches, c.frame.weight(weight, "matrix", shape=flat), c.get(bias), domain=KERNELS
    )
    return c.op.Unsqueeze(projected, [2, 3, 4])
