"""Prepares an image as the checkpoint's own processor does, for the sizes that the tower was compiled for."""

import math
from collections.abc import Sequence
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

    from stages.lib.runtime.images import ImageSource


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
    """This tells the user that the image was resized to a compiled size, if it was."""


class PictureReader:
    """Turns images into pictures for one model. `grids` are the sizes that its tower was compiled for."""

    def __init__(self, model: Path, facts: ModelFacts, grids: Sequence[Grid]) -> None:
        self._model, self._facts, self._grids = model, facts, grids

    def open(self, source: "ImageSource") -> Picture:
        """Read and prepare an image, or refuse it if the build is text only."""
        from stages.lib.runtime.images import image_name, read_image  # A text prompt is spared Pillow.

        if (vision := self._facts.vision) is None or not self._grids:
            raise InputError(
                "An image was given, but this build is text only. Images need a checkpoint with a vision "
                "tower and an image processor, built without model.vision=false."
            )
        image = read_image(source)
        if vision.tile is None:
            return self._as_grid(image, image_name(source), vision)
        token_ids, tiles = self._processor(image)
        return Picture(
            token_ids, list(tiles.reshape(-1, *vision.pixel_shape(self._grids[0]))), self._grids[0]
        )

    @cached_property
    def _processor(self) -> Any:
        """The checkpoint's processor. It is opened late, since text alone needs no transformers."""
        from stages.lib.models.architecture import read_config
        from stages.lib.models.image_processors import TileProcessor, image_processor

        folder, config = self._model / TOKENIZER_FOLDER, read_config(self._model)
        if self._facts.vision and self._facts.vision.tile:
            return TileProcessor(folder, config, split=self._facts.split_images)
        return image_processor(folder, config)

    def _as_grid(self, image: "Image", name: str, vision: VisionFacts) -> Picture:
        """Resize the image to the compiled size that is nearest to its own, and cut it into patches."""
        grid = own = vision.grid(image.height, image.width)
        if own not in self._grids:
            grid = min(self._grids, key=lambda grid: _distance(image, grid, vision.patch_size))
        height, width = (side * vision.patch_size for side in grid)
        resized = image.resize((width, height), self._processor.resample)
        pixels = np.asarray(self._processor(resized, do_resize=False)["pixel_values"], np.float32)
        if pixels.shape != vision.pixel_shape(grid):
            raise InputError(
                f"The checkpoint's image processor gives patches of {list(pixels.shape)}, but its tower "
                f"takes {list(vision.pixel_shape(grid))}. Correct its preprocessor_config.json."
            )
        note = (
            f"{name} is {image.height} x {image.width} (height x width), and was resized to the nearest "
            f"compiled size, {height} x {width}. List its size in image_sizes to use it as it is."
        )
        token_ids = [vision.image_token_id] * vision.tokens(grid)
        return Picture(token_ids, [pixels], grid, None if grid == own else note)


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
