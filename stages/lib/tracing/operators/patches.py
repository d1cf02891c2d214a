"""Translates the convolutions with which a vision tower projects its patches, and their pooling."""

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from torch import Tensor

from stages.lib.ir.weight_spec import KERNELS
from stages.lib.tracing.operators.call import OperatorCall, translates
from stages.lib.tracing.trace_graph import UntraceableError


@translates("conv3d")
def _whole_patches(
    c: OperatorCall, x: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any
) -> ir.Value:
    """Translate a convolution of inputs that are one patch each."""
    if x.shape[1:] != weight.shape[1:] or math.prod(c.out.shape[2:]) != 1:
        raise UntraceableError("it has a 3-D convolution that is more than a projection of patches")
    patches = c.graph.reshape(x, (len(x), math.prod(x.shape[1:])))
    return c.op.Unsqueeze(_project(c, patches, weight, bias), [2, 3, 4])


@translates("conv2d")
def _image_patches(
    c: OperatorCall,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] | str = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
) -> ir.Value:
    """Translate a convolution whose steps are as large as its kernel. No tensor on the way has five axes."""
    channels, height, width = weight.shape[1:]
    is_padded = padding == "same" or (padding != "valid" and any(padding))
    if tuple(stride) != (height, width) or is_padded or max(dilation) > 1 or groups > 1:
        raise UntraceableError("it has a 2-D convolution that is more than a projection of patches")
    op, (down, across), image = c.op, c.out.shape[2:], c.get(x)
    axes = [c.axis(x, 2), c.axis(x, 3)]
    if x.shape[2:] != (down * height, across * width):
        image = op.Slice(image, [0, 0], [down * height, across * width], axes)
    strips = op.Transpose(op.Reshape(image, [-1, channels, down, height * across * width]), perm=[0, 2, 1, 3])
    patches = op.Transpose(op.Reshape(strips, [-1, channels * height, across, width]), perm=[0, 2, 1, 3])
    projected = _project(c, op.Reshape(patches, [-1, channels * height * width]), weight, bias)
    return op.Transpose(op.Reshape(projected, [-1, down, across, len(weight)]), perm=[0, 3, 1, 2])


@translates("avg_pool2d")
def _pooled_patches(
    c: OperatorCall, x: Tensor, kernel: Sequence[int], stride: Sequence[int] = (), *_: Any
) -> ir.Value:
    """Translate a mean over squares that cover the patches exactly."""
    (height, width), (down, across) = kernel, c.out.shape[2:]
    if tuple(stride or kernel) != (height, width) or x.shape[2:] != (down * height, across * width):
        raise UntraceableError("it pools patches in squares that overlap, or that do not cover them")
    squares = c.op.Reshape(c.get(x), [-1, height, across, width])
    return c.op.Reshape(c.op.ReduceMean(squares, axes=[1, 3], keepdims=0), [-1, x.shape[1], down, across])


def _project(c: OperatorCall, patches: ir.Value, weight: Tensor, bias: Tensor | None) -> ir.Value:
    matrix = c.graph.weight(weight, "matrix", shape=(len(weight), math.prod(weight.shape[1:])))
    return c.op.Linear(patches, matrix, *([] if bias is None else [c.get(bias)]), domain=KERNELS)
