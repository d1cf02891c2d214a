"""Translates views, joins and the operators that make new tensors."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from torch import Tensor

from stages.lib.tracing.operators.call import OperatorCall, translates
from stages.lib.tracing.trace_graph import onnx_type


@translates("view reshape unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as")
def _reshape(c: OperatorCall, x: Tensor, *_: Any) -> ir.Value:
    return c.graph.reshape(x, c.out.shape)


@translates("expand expand_as")
def _expand(c: OperatorCall, x: Tensor, *_: Any, **__: Any) -> ir.Value:
    before = (1,) * (c.out.ndim - x.ndim) + tuple(x.shape)
    grown = [1 if old == new else new for old, new in zip(before, c.out.shape, strict=True)]
    return c.get(x) if x.shape == c.out.shape else c.op.Expand(c.get(x), c.graph.sizes(grown))


@translates("copy")
def _copy(c: OperatorCall, _: Tensor, source: Tensor, *__: Any) -> ir.Value:
    return _expand(c, source)


@translates("repeat")
def _repeat(c: OperatorCall, x: Tensor, repeats: Sequence[int]) -> ir.Value:
    padded = (1,) * (len(repeats) - x.ndim) + tuple(x.shape)
    return c.op.Tile(c.graph.reshape(x, padded), c.graph.sizes(repeats))


@translates("permute")
def _permute(c: OperatorCall, x: Tensor, dims: Sequence[int]) -> ir.Value:
    return c.op.Transpose(c.get(x), perm=[dim % x.ndim for dim in dims])


@translates("transpose t")
def _transpose(c: OperatorCall, x: Tensor, a: int = 0, b: int = -1) -> ir.Value:
    order = list(range(x.ndim))
    order[a], order[b] = order[b], order[a]
    return _permute(c, x, order)


@translates("slice")
def _slice(
    c: OperatorCall, x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> ir.Value:
    first, stop, _ = slice(start, end).indices(x.shape[dim])
    if step == 1:
        c.graph.note_view(c.out, x, dim % x.ndim, first)
    if x.shape == c.out.shape:
        return c.get(x)
    if c.graph.is_dynamic(c.out.shape[dim]) and not c.graph.is_dynamic(x.shape[dim]):
        return c.op.Gather(c.get(x), c.op.Add(c.op.count(c.graph.sizes([stop - first])), first), axis=dim)
    return c.op.Slice(c.get(x), [first], [stop], [c.axis(x, dim)], [step])


@translates("select")
def _select(c: OperatorCall, x: Tensor, dim: int, index: int) -> ir.Value:
    return c.op.Gather(c.get(x), index, axis=c.axis(x, dim))


@translates("split split_with_sizes chunk")
def _split(c: OperatorCall, x: Tensor, _: Any, dim: int = 0) -> Sequence[ir.Value]:
    if len(c.outputs) == 1:
        return [c.get(x)]
    sizes = c.graph.sizes([part.shape[dim] for part in c.outputs])
    return c.op.Split(c.get(x), sizes, axis=c.axis(x, dim), outputs=len(c.outputs))


@translates("unbind")
def _unbind(c: OperatorCall, x: Tensor, dim: int = 0) -> Sequence[ir.Value]:
    return [_select(c, x, dim, index) for index in range(x.shape[dim])]


@translates("cat")
def _cat(c: OperatorCall, tensors: Sequence[Tensor], dim: int = 0) -> ir.Value:
    parts = [tensor for tensor in tensors if tensor.numel()]
    if len(parts) == 1:
        return c.get(parts[0])
    (axis,) = {c.axis(part, dim) for part in parts}
    return c.op.Concat(*map(c.get, parts), axis=axis)


@translates("stack")
def _stack(c: OperatorCall, tensors: Sequence[Tensor], dim: int = 0) -> ir.Value:
    return c.op.Concat(*(c.op.Unsqueeze(c.get(tensor), [dim]) for tensor in tensors), axis=dim)


@translates("constant_pad_nd")
def _pad(c: OperatorCall, x: Tensor, pad: Sequence[int], value: float = 0) -> ir.Value:
    if not any(pad):
        return c.get(x)
    for side, amount in enumerate(pad):
        if amount:
            c.axis(x, -1 - side // 2)
    amounts = [*pad, *[0] * (2 * x.ndim - len(pad))]
    return c.op.Pad(c.get(x), amounts[-2::-2] + amounts[::-2], c.get(value))


def _filled(c: OperatorCall, value: Any) -> ir.Value:
    return c.op.Expand(c.get(value), c.graph.sizes(c.out.shape))


translates("zeros zeros_like new_zeros empty_like new_empty")(lambda c, *_, **__: _filled(c, 0))
translates("ones ones_like new_ones")(lambda c, *_, **__: _filled(c, 1))
translates("full full_like new_full")(lambda c, *args, **_: _filled(c, args[-1]))


@translates("arange")
def _arange(c: OperatorCall, *bounds: int, **_: Any) -> ir.Value:
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    limits = (c.op.Squeeze(c.graph.sizes([bound]), [0]) for bound in (start, stop))
    return c.op.Cast(c.op.Range(*limits, step), to=onnx_type(c.out.dtype))
