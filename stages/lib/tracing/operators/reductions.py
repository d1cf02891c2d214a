"""Translates sums, extremes and norms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from stages.lib.ir.weight_spec import KERNELS
from stages.lib.tracing.operators.call import OperatorCall, translates
from stages.lib.tracing.trace_graph import UntraceableError


def _axes(c: OperatorCall, x: Tensor, dims: Sequence[int] | None) -> list[int]:
    return [c.axis(x, dim) for dim in dims or range(x.ndim)]


@translates("mean")
def _mean(
    c: OperatorCall, x: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, **_: Any
) -> ir.Value:
    return c.op.ReduceMean(c.get(x), axes=_axes(c, x, dims), keepdims=int(keepdim))


@translates("std")
def _std(c: OperatorCall, x: Tensor, dims: Sequence[int], *flags: bool, **named: Any) -> ir.Value:
    """Translate any overload. They take `unbiased` or `correction`, and `keepdim` shows in the result."""
    axes = _axes(c, x, dims)
    count = math.prod(x.shape[axis] for axis in axes)
    correction = flags[0] if flags else 1 if named.get("correction") is None else named["correction"]
    centred = c.op.Sub(c.get(x), c.op.ReduceMean(c.get(x), axes=axes))
    mean = c.op.ReduceMean(c.op.Mul(centred, centred), axes=axes, keepdims=int(c.out.ndim == x.ndim))
    return c.op.Sqrt(c.op.Mul(mean, count / (count - correction)))


@translates("amax")
def _amax(c: OperatorCall, x: Tensor, dims: Sequence[int] = (), keepdim: bool = False) -> ir.Value:
    return c.op.ReduceMax(c.get(x), axes=_axes(c, x, dims), keepdims=int(keepdim))


@translates("all")
def _all(c: OperatorCall, x: Tensor, dim: int, keepdim: bool = False) -> ir.Value:
    any_false = c.op.ReduceMax(
        c.op.to_float(c.op.Not(c.graph.get(x))), axes=[c.axis(x, dim)], keepdims=int(keepdim)
    )
    return c.op.Less(any_false, 0.5)


@translates("sum")
def _sum(
    c: OperatorCall, x: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, **_: Any
) -> ir.Value:
    return c.op.Sum(c.get(x), domain=KERNELS, rank=x.ndim, axes=_axes(c, x, dims), keepdims=int(keepdim))


@translates("linalg_vector_norm")
def _norm(
    c: OperatorCall,
    x: Tensor,
    order: float = 2,
    dims: Sequence[int] | None = None,
    keepdim: bool = False,
    **_: Any,
) -> ir.Value:
    if order == 2:
        return c.op.ReduceL2(c.get(x), axes=_axes(c, x, dims), keepdims=int(keepdim))
    if order != 1:
        raise UntraceableError(f"it takes a norm of order {order}")
    return c.op.Sum(
        c.op.Abs(c.get(x)), domain=KERNELS, rank=x.ndim, axes=_axes(c, x, dims), keepdims=int(keepdim)
    )


@translates("softmax")
def _softmax(c: OperatorCall, x: Tensor, dim: int, *_: Any, **__: Any) -> ir.Value:
    return c.op.Softmax(c.get(x), axis=c.axis(x, dim))


@translates("layer_norm")
def _layer_norm(
    c: OperatorCall,
    x: Tensor,
    shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> ir.Value:
    scale = np.ones(shape, np.float32) if weight is None else c.get(weight)
    shift = [] if bias is None else [c.get(bias)]
    return c.op.LayerNormalization(c.get(x), scale, *shift, axis=-len(shape), epsilon=eps)


@translates("rms_norm")
def _rms_norm(
    c: OperatorCall, x: Tensor, shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> ir.Value:
    if len(shape) != 1:
        raise UntraceableError("it has an RMS norm over several axes")
    scale = np.ones(shape, np.float32) if weight is None else c.get(weight)
    return c.op.RmsNorm(c.get(x), scale, domain=KERNELS, epsilon=eps or torch.finfo(torch.float32).eps)
