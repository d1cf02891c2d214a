"""Has a tower read its image's size from the graph's input, so that one export serves every size.

transformers works out what follows from the size in a few functions that all such towers share. Those here
stand in for them, and have their parameters.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stages.lib.tracing.patches.tower_attention import PatchWindows
from stages.lib.tracing.trace_graph import UntraceableError
from stages.lib.tracing.tracer import Tracer


def _on_grid(kernel: str, **settings: int) -> Any:
    tracer = Tracer.current()
    (grid,) = (value for value in tracer.graph.inputs if value.name == "image_grid_thw")
    return tracer.kernel(kernel, grid, **settings)


def _positions(grid_thw: Tensor, spatial_merge_size: int, include_temporal: bool = False, **_: Any) -> Tensor:
    found = _on_grid("PatchPositions", merge=spatial_merge_size)
    positions = Tracer.current().tensor(found, (int(grid_thw.prod()), 2), torch.int64)
    return torch.nn.functional.pad(positions, (1, 0)) if include_temporal else positions


def _neighbours(
    grid_thw: Tensor,
    num_grid_per_side: int,
    mode: str = "bilinear",
    align_corners: bool = False,
    spatial_merge_size: int = 1,
    padding: str = "border",
    **_: Any,
) -> tuple[Tensor, Tensor]:
    if (mode, align_corners, padding) != ("bilinear", True, "border"):
        raise UntraceableError("its vision tower does not resize its positions bilinearly by their corners")
    corners, weights = _on_grid(
        "PatchNeighbours", merge=spatial_merge_size, side=num_grid_per_side, outputs=2
    )
    tracer, shape = Tracer.current(), (int(grid_thw.prod()), 4)
    return tracer.tensor(corners, shape, torch.int64), tracer.tensor(weights, shape)


class _SameOrder:
    """Takes the place of the order that sorts patches by window, and moves none: the op finds them."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ not in ("__getitem__", "argsort"):
            raise UntraceableError("its vision tower computes with the order of its windows")
        return args[0]


def _windows(
    grid_thw: Tensor, spatial_merge_size: int, window_size: int, patch_size: int, **_: Any
) -> tuple[_SameOrder, PatchWindows]:
    tokens = window_size // spatial_merge_size // patch_size
    return _SameOrder(), PatchWindows(tokens * spatial_merge_size, spatial_merge_size)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "get_max_seqlen": lambda *_, **__: None,
    "get_vision_attention_seqlens": lambda *_, **__: (PatchWindows(), None),
    "get_vision_interpolation_indices_and_weights": _neighbours,
    "get_vision_position_ids": _positions,
    "get_vision_window_index": _windows,
}
