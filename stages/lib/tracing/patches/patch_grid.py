"""Has a tower read its image's size from the graph's input, so that one export serves every size.

transformers works out what follows from the size in a few functions that all such towers share. Those here
stand in for them, and have their parameters.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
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


@contextmanager
def pooled_tower(tower: Any, patches: int) -> Iterator[Tensor]:
    """Have Gemma 4's tower take one image with no padding, in which the patches of a token lie together.

    It yields the positions to call the model with. They are only counted: the tower gets the graph's own.
    """
    tracer, merge = Tracer.current(), tower.config.pooling_kernel_size
    rows, columns = tracer.tensor(_on_grid("PatchPositions", merge=merge), (patches, 2), torch.int64).unbind(
        1
    )
    positions = torch.stack([columns, rows], 1)

    def pool(hidden: Tensor, *_: Any) -> tuple[Tensor, int]:
        """The tower indexes its batch by the second result, which would be a mask of the real tokens."""
        return hidden.unflatten(1, (-1, merge**2)).mean(2), 0

    def replacing(given: dict[str, Any], _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | given

    tower.pooler._avg_pool_by_positions = pool
    with tracer.paused():
        example = torch.zeros(1, patches, 2, dtype=torch.int8)
    with (
        tower.register_forward_pre_hook(
            partial(replacing, {"pixel_position_ids": positions[None]}), with_kwargs=True
        ),
        tower.encoder.register_forward_pre_hook(
            partial(replacing, {"attention_mask": None}), with_kwargs=True
        ),
    ):
        yield example


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "get_max_seqlen": lambda *_, **__: None,
    "get_vision_attention_seqlens": lambda *_, **__: (PatchWindows(), None),
    "get_vision_interpolation_indices_and_weights": _neighbours,
    "get_vision_position_ids": _positions,
    "get_vision_window_index": _windows,
}
