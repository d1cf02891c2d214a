"""Prepares an image as the checkpoint's own processor does, as far as the program has room for it."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from stages.errors import InputError
from stages.lib.models.facts import TOKENIZER_FOLDER, ModelFacts, VisionFacts
from stages.lib.runtime.spans import Grid

if TYPE_CHECKING:
    from PIL.Image import Image

    from stages.lib.runtime.vision.images import ImageSource

_LIMITS = [2**power for power in range(14, 1, -1)]


@dataclass(frozen=True)
class Picture:
    """An image that is ready for the tower, which takes it in one run or in a run for each tile."""

    token_ids: Sequence[int]
    """The tokens that take the place of its one image token in a prompt."""
    pixels: Sequence[np.ndarray]
    """The tower's input for each run."""
    grid: Grid
    """The patches down and across in each run."""
    note: str | None = None
    """This tells the user that the image was resized to suit the program, if it was."""


class PictureReader:
    """Turns images into pictures for one model.

    `grids` are the only sizes that its tower takes, or None if the tower's shapes are free.
    """

    def __init__(
        self,
        model: Path,
        facts: ModelFacts,
        grids: Sequence[Grid] | None,
        opening: Callable[[], AbstractContextManager[None]] = nullcontext,
        max_patches: int | None = None,
    ) -> None:
        """`opening` surrounds the reading of the processor's files, which the first image sets off.

        `max_patches` is the most that the device takes in one image, if it has such a limit.
        """
        self._device_limit = (
            max_patches // facts.vision.merge_size**2 if max_patches and facts.vision else None
        )
        self._model, self._facts, self._grids, self._opening = model, facts, grids, opening

    def load(self) -> None:
        """Read the processor now."""
        _ = self._processor

    def token_limit(self, sources: Sequence["ImageSource"], room: int) -> int | None:
        """Return the most tokens that each image may take, so that together they take at most `room`.

        None means that they fit as they are, or that their sizes are fixed. A limit is the device's own, or a
        power of two. So as a conversation grows, its images seldom change size, and its turns can be reused.
        """
        from stages.lib.runtime.vision.images import image_size

        if self._vision.tile or self._grids is not None:
            return None
        sizes = [image_size(source) for source in sources]
        most = self._device_limit
        for limit in (most, *(limit for limit in _LIMITS if most is None or limit < most)):
            if sum(self._processor.tokens(*size, limit) for size in sizes) <= room:
                return limit
        return _LIMITS[-1]

    def open(self, source: "ImageSource", limit: int | None = None) -> Picture:
        """Read and prepare an image. `limit` is what `token_limit` gave for the images of its prompt."""
        from stages.lib.runtime.vision.images import image_name, read_image  # A text prompt is spared Pillow.

        vision, image, name = self._vision, read_image(source), image_name(source)
        if vision.tile:
            token_ids, tiles = self._processor(image)
            grid = vision.grid(image.height, image.width)
            return Picture(token_ids, list(tiles.reshape(-1, *vision.pixel_shape(grid))), grid)
        if self._grids is None:
            pixels, grid = self._processor(image, limit)
            wanted = self._processor.tokens(image.height, image.width)
            is_changed = vision.tokens(grid) < wanted
            goal = (
                "the most that this device takes" if limit == self._device_limit else "what fits in ctx_len"
            )
            remedy = f"In full detail it would take {wanted} tokens."
        else:
            grid = own = vision.grid(image.height, image.width)
            if is_changed := own not in self._grids:
                grid = min(self._grids, key=lambda grid: _distance(image, grid, vision.patch_size))
            pixels = self._processor.at_grid(image, grid)
            goal, remedy = "the nearest compiled size", "List its size in image_sizes to use it as it is."
        height, width = (side * vision.patch_size for side in grid)
        note = (
            f"{name} is {image.height} x {image.width} (height x width), and was resized to {goal}, "
            f"{height} x {width}. {remedy}"
        )
        token_ids = [vision.image_token_id] * vision.tokens(grid)
        return Picture(token_ids, [pixels], grid, note if is_changed else None)

    @property
    def _vision(self) -> VisionFacts:
        if self._facts.vision is None or self._grids == []:
            raise InputError(
                "An image was given, but this build is text only. Images need a checkpoint with a vision "
                "tower and an image processor, built without model.vision=false."
            )
        return self._facts.vision

    @cached_property
    def _processor(self) -> Any:
        """The checkpoint's processor. It is opened late, since text alone needs no transformers."""
        from stages.lib.models.architecture import read_config
        from stages.lib.models.image_processors import GridProcessor, TileProcessor

        with self._opening():
            folder, config = self._model / TOKENIZER_FOLDER, read_config(self._model)
            if self._vision.tile:
                return TileProcessor(folder, config, split=self._facts.split_images)
            return GridProcessor(folder, config, self._vision)


def _distance(image: "Image", grid: Grid, patch_size: int) -> float:
    """Return how far a size is from the image's. A stretch loses more than scaling, so it counts double."""
    down, across = (
        math.log(own / side / patch_size) for own, side in zip(image.size[::-1], grid, strict=True)
    )
    return 2 * abs(down - across) + abs(down + across) / 2


def tower_runs(pictures: Sequence[Picture]) -> list[tuple[np.ndarray, Grid]]:
    """Return the pixels and the grid of each run of the tower that the pictures take, in order."""
    return [(pixels, picture.grid) for picture in pictures for pixels in picture.pixels]


def place_pictures(ids: np.ndarray, pictures: Sequence[Picture], vision: VisionFacts) -> np.ndarray:
    """Return a prompt with all the tokens of its pictures. It has those, or one image token for each."""
    positions = np.flatnonzero(ids == vision.image_token_id)
    if len(positions) == len(pictures):
        first, *others = np.split(ids, positions)
        placed = [
            part for each, text in zip(pictures, others, strict=True) for part in (each.token_ids, text[1:])
        ]
        return np.concatenate([first, *placed])
    counts = [vision.tokens(grid) for _, grid in tower_runs(pictures)]
    runs = np.split(positions, np.cumsum(counts)[:-1])
    if len(positions) != sum(counts) or any(run[-1] - run[0] >= len(run) for run in runs):
        raise InputError(
            f"The prompt has {len(positions)} image tokens (id {vision.image_token_id}), but its images take "
            f"runs of {', '.join(map(str, counts))}. Give each image its runs, or a single token."
        )
    return ids
