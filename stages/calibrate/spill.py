"""Moves tensors from memory to disk, so that what each layer leaves behind does not add up."""

from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import torch
from torch.utils import _pytree as pytree


def spilled(tensors: Any, folder: Path) -> Any:
    """Return equal tensors, in any nesting, that take no memory until they are read."""

    def spill(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel():
            return tensor
        with NamedTemporaryFile(dir=folder) as file:  # The mapping outlives the file's name.
            file.write(tensor.detach().contiguous().numpy().data)
            file.flush()
            return torch.from_file(file.name, False, tensor.numel(), dtype=tensor.dtype).view(tensor.shape)

    return pytree.tree_map_only(torch.Tensor, spill, tensors)
