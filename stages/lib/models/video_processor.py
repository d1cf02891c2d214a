"""Opens Qwen3-VL's video processor in transformers, and has it take a clip a few frames at a time."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.image_utils import SizeDict
from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import VideoMetadata

from stages.lib.models.facts import CHANNELS, VisionFacts
from stages.lib.models.image_processors import processing

_MARKERS = {
    "vision_start_token": "<|vision_start|>",
    "video_token": "<|video_pad|>",
    "vision_end_token": "<|vision_end|>",
}
VIDEO_MARK = "".join(_MARKERS.values())
"""What a chat template writes for a video."""


class _WithoutTorchvision(BaseVideoProcessor):
    """Takes the place of the two steps that transformers hands to torchvision."""

    def resize(self, image: Any, size: SizeDict, **_: Any) -> Any:  # type: ignore[override]
        """Only give the size, since the frames are resized one by one as they are decoded."""
        return size.height, size.width

    def normalize(self, image: Any, mean: Any, std: Any, **_: Any) -> Any:  # type: ignore[override]
        return (image - torch.as_tensor(mean).view(-1, 1, 1)) / torch.as_tensor(std).view(-1, 1, 1)


class _Processor(Qwen3VLVideoProcessor, _WithoutTorchvision):  # type: ignore[misc]
    pass


class VideoProcessor:
    """Chooses a clip's frames and their size, and cuts them into patches.

    The tower takes a *group* of consecutive frames in one run, as it takes an image. A group has two.
    """

    def __init__(self, folder: Path, vision: VisionFacts) -> None:
        with processing("video"):
            self._processor: Any = _Processor.from_pretrained(folder)
        self._vision = vision

    def indices(self, frames: int, fps: float, most_groups: int | None = None) -> list[int]:
        """Return which of a clip's frames the model sees."""
        clip, group = VideoMetadata(frames, fps), self._vision.temporal_patch_size
        with processing("video"):
            chosen = self._processor.sample_frames(clip)
            if most_groups and len(chosen) > most_groups * group:
                chosen = self._processor.sample_frames(clip, num_frames=most_groups * group)
        return list(map(int, chosen))

    def grid(self, frames: int, height: int, width: int, limit: int | None = None) -> tuple[int, int]:
        """Return the patches down and across in a frame. The clip takes about `limit` tokens at most."""
        own, vision = self._processor, self._vision
        side, group = vision.patch_size * vision.merge_size, vision.temporal_patch_size
        with processing("video"):
            # Despite their names, these are the least and the most pixels in all the frames together.
            size = {name: own.size[name] for name in ("shortest_edge", "longest_edge")}
            if limit:
                size = {name: min(pixels, limit * side**2 * group) for name, pixels in size.items()}
            shape = torch.empty(1, max(frames, group), CHANNELS, height, width, device="meta")
            down, across = own.resize(shape, SizeDict(**size), None, side, group, own.cap_pixels_per_frame)
        return down // vision.patch_size, across // vision.patch_size

    def patches(self, frames: Iterable[np.ndarray], grid: tuple[int, int]) -> Iterator[np.ndarray]:
        """Yield the tower's input for each group of the frames, once they are resized to the grid."""
        own, vision = self._processor, self._vision
        resized = (self._resized(frame, grid) for frame in frames)
        while group := list(islice(resized, vision.temporal_patch_size)):
            with processing("video"):
                scaling = own.do_rescale, own.rescale_factor, own.do_normalize, own.image_mean, own.image_std
                pixels = own.rescale_and_normalize(torch.cat(group)[None], *scaling).float()
                sizes = vision.patch_size, vision.merge_size, vision.temporal_patch_size
                patches = own.patchify(pixels, *sizes)[0][0].numpy()
            yield patches

    def text(self, indices: Sequence[int], fps: float, grid: tuple[int, int]) -> str:
        """Return what takes the place of `VIDEO_MARK` in a prompt: each group's time, and its tokens."""
        groups = -(-len(indices) // self._vision.temporal_patch_size)
        clip = VideoMetadata(indices[-1] + 1, fps, frames_indices=list(indices))
        writer = object.__new__(Qwen3VLProcessor)  # Its constructor would demand a tokenizer and torchvision.
        vars(writer).update(_MARKERS, video_processor=SimpleNamespace(**vars(self._vision)))
        made = {"video_grid_thw": np.array([[groups, *grid]]), "video_metadata": [clip]}
        return str(writer.replace_video_token(made, 0))

    def _resized(self, frame: np.ndarray, grid: tuple[int, int]) -> torch.Tensor:
        """Resize with the call that torchvision makes. Pillow would round some pixels differently."""
        size = [side * self._vision.patch_size for side in grid]
        with processing("video"):
            mode = Image.Resampling(self._processor.resample).name.lower()
            pixels = torch.from_numpy(frame)[None].permute(0, 3, 1, 2)
            return torch.nn.functional.interpolate(pixels, size, mode=mode, antialias=True).contiguous()
