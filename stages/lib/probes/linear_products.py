"""Has torch compute transformers' large linear layers with oneDNN, in float32 as before.

By default torch calls MKL, which takes nearly twice as long on AMD's processors.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.functional import linear, pad
from torch.overrides import TorchFunctionMode

_LARGE = 1 << 18
"""A matrix with fewer weights does not repay the making of a kernel for its shape."""
_PIECE = 1 << 21
"""oneDNN may copy a matrix into a layout of its own, so it gets at most this many weights at a time."""
_ROWS = 16
"""It makes and keeps a kernel for each number of rows, so they are padded to a multiple of this."""


def faster_products(network: torch.nn.Module) -> AbstractContextManager[object]:
    """Return a context to run the network in. A small one is spared the cost of watching every call."""
    is_large = any(tensor.shape[-2:].numel() >= _LARGE for tensor in network.parameters())
    return _OneDnn() if is_large and torch.backends.mkldnn.is_available() else nullcontext()


class _OneDnn(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _linear(*args) if func is linear and not kwargs else func(*args, **kwargs or {})


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if weight.numel() < _LARGE or not inputs.numel() or {inputs.dtype, weight.dtype} != {torch.float32}:
        return linear(inputs, weight, bias)
    count, step = inputs.shape[:-1].numel(), max(1, _PIECE // weight.shape[1])
    rows = pad(inputs.reshape(count, -1), (0, 0, 0, -count % _ROWS)).to_mkldnn()
    products = (linear(rows, piece).to_dense()[:count] for piece in weight.split(step))
    if step >= len(weight):
        (result,) = products
    else:
        result = torch.empty(count, len(weight))
        for columns, product in zip(result.split(step, 1), products, strict=True):
            columns.copy_(product)
    return (result if bias is None else result.add_(bias)).view(*inputs.shape[:-1], -1)
