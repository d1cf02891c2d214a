"""A prompt as a program takes it: token ids and, with images, their positions and features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from stages.errors import InputError
from stages.lib.models.facts import VisionFacts

Grid = tuple[int, int]
"""An image's patches, down and across."""
Features = Mapping[str, np.ndarray]
"""`vision_embeds` [image tokens, hidden], and `deepstack_features` [layers, image tokens, hidden]."""
TOKEN_AXIS = -2


@dataclass(frozen=True)
class Row:
    token_ids: np.ndarray
    rope: np.ndarray | None = None
    """Time, height and width of each token, [3, tokens]. None counts all three like text."""
    features: Features = field(default_factory=dict)
    """In the order of the image tokens. The row may end before they are used up."""


def join_features(images: Sequence[Features]) -> Features:
    return {name: np.concatenate([image[name] for image in images], TOKEN_AXIS) for name in images[0]}


def image_row(
    token_ids: Sequence[int] | np.ndarray, grids: Sequence[Grid], features: Features, vision: VisionFacts
) -> Row:
    """A row whose image tokens get M-RoPE positions. It may end in the middle of an image."""
    ids = np.asarray(token_ids, np.int64)
    places = np.flatnonzero(ids == vision.image_token_id)
    rope = np.empty((3, len(ids)), np.int64)
    done = position = 0
    for grid in grids:
        own, places = np.split(places, [vision.tokens(grid)])
        if not len(own):
            break
        start, stop = own[0], min(own[0] + vision.tokens(grid), len(ids))
        if not np.array_equal(own, np.arange(start, stop)):
            raise InputError(f"The image at token {start} needs {vision.tokens(grid)} image tokens in a row.")
        rope[:, done:start] = position + np.arange(start - done)
        position += start - done
        down, across = np.divmod(np.arange(len(own)), grid[1] // vision.merge_size)
        rope[:, start:stop] = position + np.stack([np.zeros_like(down), down, across])
        done, position = stop, rope[:, start:stop].max() + 1
    if len(places):
        raise InputError(f"Token {places[0]} is an image token, but no image is left for it.")
    rope[:, done:] = position + np.arange(len(ids) - done)
    return Row(ids, rope, features)
