"""Watches or changes what torch does inside transformers' layers, without touching their code."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"}
_LARGEST_WIDENED = 1 << 26
"""A larger operand, such as a whole stack of experts, would take too much memory in float64."""


class Route(NamedTuple):
    """What a top-k chose, and the scores that it chose from."""

    chosen: np.ndarray
    scores: np.ndarray

    def without_masked(self) -> "Route":
        """Return the route with -1 for each masked choice, as when a token has fewer than k before it."""
        is_masked = np.take_along_axis(self.scores, self.chosen, -1) == -np.inf
        return Route(np.where(is_masked, -1, self.chosen), self.scores)


class TopKs(TorchFunctionMode):
    """Records each top-k. Given `forced` routes, it makes each take the next of those instead."""

    def __init__(self, forced: deque[Route] | None = None) -> None:
        super().__init__()
        self._forced = forced
        self.routes: list[Route] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.topk, torch.Tensor.topk):
            return func(*args, **kwargs or {})
        if self._forced is not None:
            chosen = torch.tensor(self._forced.popleft().chosen)
            return torch.return_types.topk((args[0].gather(-1, chosen), chosen))
        result = func(*args, **kwargs or {})
        self.routes.append(Route(result.indices.numpy().copy(), args[0].numpy().copy()))
        return result


class WideProducts(TorchFunctionMode):
    """Works out each matrix product in float64, and rounds its result to float32 once."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _PRODUCTS and not kwargs:
            operands = [arg for arg in args if arg is not None]
            if all(x.dtype == torch.float32 and x.numel() <= _LARGEST_WIDENED for x in operands):
                return func(*(operand.double() for operand in operands)).float()
        return func(*args, **kwargs or {})
