"""Finds the vision tower in any of transformers' models, and reads what it gives."""

import inspect
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from stages.errors import UnsupportedError
from stages.lib.models.facts import CHANNELS


def tower_of(model: Any) -> Any:
    """Return the module that turns pixels into hidden states. A projector may follow it."""
    return model.get_encoder(modality="image")


def tower_layers(model: Any) -> torch.nn.ModuleList:
    """Return the tower's stack of repeated layers, which is its longest list of modules that attend."""
    stacks = [
        module
        for module in tower_of(model).modules()
        if isinstance(module, torch.nn.ModuleList)
        and any("Attention" in type(inner).__name__ for inner in module.modules())
    ]
    if not stacks:
        raise UnsupportedError(
            f"The vision tower of {model.config.model_type} has no stack of attention layers, so it cannot "
            "be built. Set model.vision=false."
        )
    return max(stacks, key=len)


def takes_grid(model: Any) -> bool:
    """Return whether the tower takes a grid of patches of any size, and not tiles of one size."""
    return "image_grid_thw" in inspect.signature(model.base_model.get_image_features).parameters


def pools_grid(model: Any) -> bool:
    """Return whether the tower takes any grid as patches with their positions, and pools them into tokens."""
    return "image_position_ids" in inspect.signature(model.base_model.get_image_features).parameters


def merge_size(tower_config: Any) -> int:
    """Return the side of the square of a grid's patches that becomes one token."""
    return int(getattr(tower_config, "pooling_kernel_size", None) or tower_config.spatial_merge_size)


def merge_order(grid: tuple[int, int], merge: int) -> np.ndarray:
    """Return the indices of a grid's patches, counted row by row, with those of each token together."""
    return np.arange(grid[0] * grid[1]).reshape(-1, merge, grid[1] // merge, merge).swapaxes(1, 2).ravel()


def has_mrope(model: Any) -> bool:
    """Return whether the language half gives image tokens rotary positions in time, height and width."""
    return hasattr(model.base_model, "get_rope_index")


def patch_width(tower_config: Any) -> int:
    """Return the number of values in one patch of a grid."""
    return CHANNELS * getattr(tower_config, "temporal_patch_size", 1) * tower_config.patch_size**2


def deepstack_layers(config: Any) -> int:
    """Return how many of the first text layers have further features of the tower added to their output."""
    return len(getattr(config.vision_config, "deepstack_visual_indexes", ()))


def image_features(result: Any) -> dict[str, torch.Tensor]:
    """Return what `get_image_features` gave, by the names of our ports, with a row for each image token."""
    features = {"vision_embeds": _rows(result.pooler_output)}
    if by_layer := getattr(result, "deepstack_features", None):
        features["deepstack_features"] = torch.stack([_rows(each) for each in by_layer])
    return features


def _rows(by_image: Any) -> torch.Tensor:
    return torch.cat([image.flatten(0, -2) for image in pytree.tree_leaves(by_image)])
