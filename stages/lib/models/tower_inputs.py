"""Each kind of tower takes a prompt's images in its own form, which is what its processor gives."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from stages.lib.models.facts import Tile, VisionFacts
from stages.lib.models.towers import merge_order

Arguments = dict[str, torch.Tensor]


class Prompt(NamedTuple):
    """A prompt with images, and the start of its answer."""

    token_ids: Sequence[int]
    length: int
    """How many of the tokens are the prompt's own."""
    images: list[torch.Tensor]
    """Each image as the vision program takes it."""
    grids: Sequence[tuple[int, int]]


def processor_outputs(vision: VisionFacts, prompt: Prompt) -> Arguments:
    """Return the arguments, beside the tokens, that transformers' model takes for the prompt."""
    is_image = (torch.tensor([prompt.token_ids]) == vision.image_token_id).int()
    kinds = _token_types(vision, prompt, is_image) if vision.tile else {"mm_token_type_ids": is_image}
    return tower_inputs(vision, prompt) | kinds


def tower_inputs(vision: VisionFacts, prompt: Prompt) -> Arguments:
    """Return those of them that `get_image_features` takes. They do not depend on the prompt's tokens."""
    if vision.tile:
        return _tiles(vision.tile, prompt)
    return _placed_patches(vision.merge_size, prompt) if vision.token_budget else _grids(prompt)


def _tiles(tile: Tile, prompt: Prompt) -> Arguments:
    pixels = torch.cat(prompt.images)
    return {"pixel_values": pixels.view(*tile.shape[:-4], *pixels.shape)}


def _token_types(vision: VisionFacts, prompt: Prompt, is_image: torch.Tensor) -> Arguments:
    """Mark the tokens that attend to each other. Where all of a prompt's do, the answer's are marked."""
    if vision.attends_across_prompt:
        return {"token_type_ids": (torch.arange(len(prompt.token_ids)) >= prompt.length).int()[None]}
    return {"token_type_ids": is_image} if vision.lookahead else {}


def _placed_patches(merge: int, prompt: Prompt) -> Arguments:
    places = (np.divmod(merge_order(grid, merge), grid[1]) for grid in prompt.grids)
    positions = [torch.from_numpy(np.stack([column, row], 1)) for row, column in places]
    return {
        "pixel_values": pad_sequence(prompt.images, batch_first=True),
        "image_position_ids": pad_sequence(positions, batch_first=True, padding_value=-1),
    }


def _grids(prompt: Prompt) -> Arguments:
    grids = torch.tensor([(1, *grid) for grid in prompt.grids])
    return {"pixel_values": torch.cat(prompt.images), "image_grid_thw": grids}
