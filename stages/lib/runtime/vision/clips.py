"""Prepares a video as the checkpoint's processor does, with the frames and pixels that there is room for."""

import math
from collections.abc import Callable, Sequence, Sized
from pathlib import Path

from stages.lib.models.facts import VisionFacts
from stages.lib.models.video_processor import VIDEO_MARK, VideoProcessor
from stages.lib.runtime.spans import Grid
from stages.lib.runtime.vision.pictures import Picture, lowest, nearest_grid
from stages.lib.runtime.vision.videos import Footage, VideoSource, measure_video, read_frames, video_name

_LEAST_GROUP_TOKENS = 64
"""To fit a limit, a video's frames shrink to about this many tokens. Past that, it is given fewer frames."""


class ClipReader:
    """Turns videos into pictures. `grids` and `device_limit` bound each run of the tower, as for an image."""

    def __init__(
        self, folder: Path, vision: VisionFacts, grids: Sequence[Grid] | None, device_limit: int | None
    ) -> None:
        self._processor = VideoProcessor(folder, vision)
        self._vision, self._grids, self._device_limit = vision, grids, device_limit

    def counter(self, source: VideoSource, encode: Callable[[str], Sized]) -> Callable[[int | None], int]:
        """Return a function that gives the tokens that the video and its timestamps take under a limit."""
        footage = measure_video(source)

        def tokens(limit: int | None) -> int:
            indices, grid = self._sampling(footage, limit)
            return len(encode(self._processor.text(indices, footage.fps, grid)))

        return tokens

    def open(self, source: VideoSource, limit: int | None) -> Picture:
        processor, footage = self._processor, measure_video(source)
        shown, in_full = self._sampling(footage, limit), self._in_full(footage)
        bound = "ctx_len and the device take" if self._grids is None else "ctx_len and image_sizes allow"
        note = (
            f"{video_name(source)} is shown as {self._described(*shown)} (height x width), which is what "
            f"{bound}. In full detail it would be {self._described(*in_full)}."
        )
        indices, grid = shown
        pixels = list(processor.patches(read_frames(source, indices), grid))
        replacement = VIDEO_MARK, processor.text(indices, footage.fps, grid)
        return Picture([], pixels, grid, None if shown == in_full else note, replacement, is_video=True)

    def _in_full(self, footage: Footage) -> tuple[list[int], Grid]:
        """Return the frames and the grid that the processor chooses when nothing limits it."""
        indices = self._processor.indices(footage.frames, footage.fps)
        return indices, self._processor.grid(len(indices), footage.height, footage.width)

    def _sampling(self, footage: Footage, limit: int | None) -> tuple[list[int], Grid]:
        """Return which frames are shown, and on which grid, in about `limit` tokens at most."""
        processor, vision = self._processor, self._vision
        indices, grid = self._in_full(footage)
        if self._grids:
            grid = nearest_grid(self._size(grid), self._grids, vision.patch_size)
        if limit:
            least = vision.tokens(grid) if self._grids else min(vision.tokens(grid), _LEAST_GROUP_TOKENS)
            indices = processor.indices(footage.frames, footage.fps, max(limit // least, 1))
        if not self._grids:
            groups = math.ceil(len(indices) / vision.temporal_patch_size)
            limit = lowest(limit, self._device_limit and self._device_limit * groups)
            grid = processor.grid(len(indices), footage.height, footage.width, limit)
        return indices, grid

    def _size(self, grid: Grid) -> tuple[int, int]:
        return grid[0] * self._vision.patch_size, grid[1] * self._vision.patch_size

    def _described(self, indices: Sequence[int], grid: Grid) -> str:
        height, width = self._size(grid)
        return f"{len(indices)} frames of {height} x {width}"
