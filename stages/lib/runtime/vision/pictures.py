"""Prepares an image or a video as the checkpoint's processor does, as far as the program has room."""

import math
from collections.abc import Callable, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from stages.errors import InputError
from stages.lib.models.facts import TOKENIZER_FOLDER, ModelFacts, VisionFacts
from stages.lib.runtime.spans import Grid
from stages.lib.runtime.text.control_tokens import Replacement
from stages.lib.runtime.text.conversation import Video

if TYPE_CHECKING:
    from stages.lib.runtime.vision.clips import ClipReader
    from stages.lib.runtime.vision.images import ImageSource

_LIMITS = [2**power for power in range(17, 1, -1)]


@dataclass(frozen=True)
class Picture:
    """An image or a video that is ready for the tower, which takes each tile or group of frames in a run."""

    token_ids: Sequence[int]
    """The tokens that take the place of its one image token in a prompt. A video has none."""
    pixels: Sequence[np.ndarray]
    """The tower's input for each run."""
    grid: Grid
    """The patches down and across in each run."""
    note: str | None = None
    """This tells the user that the image was resized to suit the program, if it was."""
    replacement: Replacement | None = None
    """This is set where the processor adds text, which has to be tokenized with the text around it."""
    is_video: bool = False


class PictureReader:
    """Turns images and videos into pictures for one model.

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
        if self._vision.video_token_id is not None:
            with suppress(InputError):  # Its fault is for whoever sends a video to hear.
                _ = self._clips

    def token_limit(
        self, sources: Sequence["ImageSource | Video"], room: int, encode: Callable[[str], Sized] = str
    ) -> int | None:
        """Return the most tokens that each image or video may take, so that together they fit the `room`.

        None means that they fit as they are. A limit is a power of two. So as a conversation grows, its
        images seldom change size, and its turns can be reused. `encode` tokenizes a video's timestamps.
        """
        if not any(isinstance(each, Video) for each in sources) and (self._vision.tile or self._grids):
            return None
        counters = [self._counter(source, encode) for source in sources]
        fitting = (limit for limit in (None, *_LIMITS) if sum(count(limit) for count in counters) <= room)
        return next(fitting, _LIMITS[-1])

    def _counter(
        self, source: "ImageSource | Video", encode: Callable[[str], Sized]
    ) -> Callable[[int | None], int]:
        """Return a function that gives the tokens which the image or the video takes under a limit."""
        from stages.lib.runtime.vision.images import image_size

        if isinstance(source, Video):
            return self._clips.counter(source.source, encode)
        vision, size = self._vision, image_size(source)
        if grids := self._grids:  # Setting the image upright may yet change which of them it gets.
            return lambda _: max(map(vision.tokens, grids))
        around = len(encode(self._processor.replacement[1])) if self._processor.replacement else 0
        return lambda limit: self._processor.tokens(*size, lowest(limit, self._device_limit)) + around

    def open(self, source: "ImageSource | Video", limit: int | None = None) -> Picture:
        """Read and prepare an image or a video. `limit` is what `token_limit` gave for its prompt."""
        from stages.lib.runtime.vision.images import image_name, read_image  # A text prompt is spared Pillow.

        if isinstance(source, Video):
            return self._clips.open(source.source, limit)
        vision, image, name = self._vision, read_image(source), image_name(source)
        if vision.tile:
            token_ids, tiles, replacement = self._processor(image)
            if vision.attends_across_prompt:  # What else the processor adds goes once around the whole text.
                token_ids = [token for token in token_ids if token == vision.image_token_id]
            grid = vision.grid(image.height, image.width)
            return Picture(
                token_ids, list(tiles.reshape(-1, *vision.pixel_shape(grid))), grid, None, replacement
            )
        if self._grids is None:
            limit = lowest(limit, self._device_limit)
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
                grid = nearest_grid((image.height, image.width), self._grids, vision.patch_size)
            pixels = self._processor.at_grid(image, grid)
            goal, remedy = "the nearest compiled size", "List its size in image_sizes to use it as it is."
        height, width = (side * vision.patch_size for side in grid)
        note = (
            f"{name} is {image.height} x {image.width} (height x width), and was resized to {goal}, "
            f"{height} x {width}. {remedy}"
        )
        token_ids = [vision.image_token_id] * vision.tokens(grid)
        return Picture(token_ids, [pixels], grid, note if is_changed else None, self._processor.replacement)

    @cached_property
    def _clips(self) -> "ClipReader":
        if self._facts.vision is None or self._facts.vision.video_token_id is None or self._grids == []:
            raise InputError(
                "A video was given, but this build takes none. Video needs Qwen3-VL or Qwen3.5, built by "
                "this release without model.vision=false."
            )
        from stages.lib.runtime.vision.clips import ClipReader

        with self._opening():
            return ClipReader(self._model / TOKENIZER_FOLDER, self._vision, self._grids, self._device_limit)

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
        from stages.lib.models.image_processors import GridProcessor, PooledGridProcessor, TileProcessor

        with self._opening():
            folder, config = self._model / TOKENIZER_FOLDER, read_config(self._model)
            if self._vision.tile:
                return TileProcessor(folder, config, split=self._facts.split_images)
            kind = PooledGridProcessor if self._vision.token_budget else GridProcessor
            return kind(folder, config, self._vision)


def nearest_grid(size: tuple[int, int], grids: Sequence[Grid], patch_size: int) -> Grid:
    """Return the grid that is nearest to a size. A stretch loses more than scaling, so it counts double."""

    def distance(grid: Grid) -> float:
        down, across = (math.log(own / side / patch_size) for own, side in zip(size, grid, strict=True))
        return 2 * abs(down - across) + abs(down + across) / 2

    return min(grids, key=distance)


def lowest(*limits: int | None) -> int | None:
    """Return the lowest of those limits that are set."""
    return min(filter(None, limits), default=None)


def tower_runs(pictures: Sequence[Picture]) -> list[tuple[np.ndarray, Grid]]:
    """Return the pixels and the grid of each run of the tower that the pictures take, in order."""
    return [(pixels, picture.grid) for picture in pictures for pixels in picture.pixels]


def place_pictures(ids: np.ndarray, pictures: Sequence[Picture], vision: VisionFacts) -> np.ndarray:
    """Return a prompt with all the tokens of its pictures. It has those, or one image token for each image.

    A video's tokens become image tokens, since the model treats a group of frames just as it does an image.
    """
    ids = _with_runs(ids, [each for each in pictures if not each.is_video], vision.image_token_id, vision)
    if not (videos := [each for each in pictures if each.is_video]):
        return ids
    assert vision.video_token_id is not None
    is_video = _with_runs(ids, videos, vision.video_token_id, vision) == vision.video_token_id
    lengths = [len(each.pixels) * vision.tokens(each.grid) for each in pictures]
    kinds = np.repeat([each.is_video for each in pictures], lengths)
    if not np.array_equal(is_video[is_video | (ids == vision.image_token_id)], kinds):
        raise InputError("The prompt marks a video before an image. Mark the images first, or give messages.")
    return np.where(is_video, vision.image_token_id, ids)


def _with_runs(ids: np.ndarray, pictures: Sequence[Picture], token: int, vision: VisionFacts) -> np.ndarray:
    """Return the prompt with a run of the token for each run of the tower, or refuse it."""
    positions = np.flatnonzero(ids == token)
    counts = [vision.tokens(grid) for _, grid in tower_runs(pictures)]
    if len(positions) == len(pictures) and all(len(each.token_ids) for each in pictures):
        first, *others = np.split(ids, positions)
        placed = [
            part for each, text in zip(pictures, others, strict=True) for part in (each.token_ids, text[1:])
        ]
        return np.concatenate([first, *placed])
    runs = np.split(positions, np.cumsum(counts, dtype=int)[:-1])
    if len(positions) != sum(counts) or any(run[-1] - run[0] >= len(run) for run in runs):
        kind, remedy = ("image", ", or a single token") if token == vision.image_token_id else ("video", "")
        raise InputError(
            f"The prompt has {len(positions)} {kind} tokens (id {token}), but its {kind}s take "
            f"runs of {', '.join(map(str, counts)) or 'none'}. Give each {kind} its runs{remedy}."
        )
    return ids
