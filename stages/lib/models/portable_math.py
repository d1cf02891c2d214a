"""Makes the constants that torch computes the same on every processor.

torch picks its kernels by the processor's instruction set, and they differ in the last bit of a power, a
sine or a long sum. Rotary frequencies are such constants, and they end up in a graph's bytes.
"""

from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

# Adding, multiplying, dividing and square roots are absent, because IEEE 754 fixes their results.
_INEXACT_OPERATORS = (
    "pow rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh erf "
    "sigmoid softplus softmax _softmax gelu silu lerp addcmul addcdiv arange linspace logspace "
    "sum mean prod cumsum cumprod std var norm linalg_vector_norm dot mv mm bmm addmm matmul linear"
)
_INEXACT = frozenset(_INEXACT_OPERATORS.split())


class PortableMath(TorchDispatchMode):
    """Within this context, an inexact float32 operator is computed in float64 and rounded once.

    Kernels still differ in the last bit of the float64, which changes about one float32 in 2**29.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket.__name__.removesuffix("_") not in _INEXACT:
            return func(*args, **kwargs)
        # They are copied first, because an operator may work in place.
        wide_args, wide_kwargs = pytree.tree_map(_widened, (args, kwargs))
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or result.is_meta or result.dtype != torch.float32:
            return result
        if any(argument.name == "dtype" and argument.kwarg_only for argument in func._schema.arguments):
            wide_kwargs["dtype"] = torch.float64
        return result.copy_(func(*wide_args, **wide_kwargs))


def _widened(item: Any) -> Any:
    if isinstance(item, torch.Tensor) and not (item.is_meta or item.is_complex()):
        return item.to(torch.float64)
    return torch.float64 if item is torch.float32 else item
