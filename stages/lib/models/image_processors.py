"""Opens a checkpoint's own image processor in transformers, in the form that needs only Pillow."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers
from PIL import Image
from transformers import AutoImageProcessor, PreTrainedConfig
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from stages.errors import InputError
from stages.lib.models.config import one_line
from stages.lib.models.facts import VisionFacts
from stages.lib.models.text_facts import TextFacts
from stages.lib.models.tokenizer import open_tokenizer
from stages.lib.models.towers import merge_order

# SmolVLM's processor is Idefics3's with video added, for which it demands a further package.
_SAME_FOR_IMAGES = {"SmolVLMProcessor": "Idefics3Processor"}
_SPLITTING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_LEAST_BUDGET = 70
"""Gemma 4 knows this budget, and its doubles."""


def _image_processor(folder: Path, config: PreTrainedConfig) -> Any:
    """Return the object that turns an image into pixel values. `folder` holds its settings."""
    with processing("image"):
        return AutoImageProcessor.from_pretrained(
            folder, config=config, backend="pil", trust_remote_code=False
        )


def _tokenizer(folder: Path) -> Any:
    if (text := TextFacts.read(folder)).problem:
        raise InputError(text.problem)
    return open_tokenizer(folder, class_name=text.tokenizer_class)


class GridProcessor:
    """Scales an image and cuts it into a grid of patches, for a tower that takes a grid of any size."""

    replacement: tuple[str, str] | None = None
    """The mark of an image in a prompt and what the processor puts there, if that is more than its tokens."""

    def __init__(self, folder: Path, config: PreTrainedConfig, vision: VisionFacts) -> None:
        self._processor, self._vision = _image_processor(folder, config), vision

    def tokens(self, height: int, width: int, limit: int | None = None) -> int:
        """Return how many tokens an image of this size takes, if it is scaled down to about `limit`."""
        with processing("image"):
            patches = self._processor.get_number_of_image_patches(height, width, self._settings(limit))
        return int(patches) // self._vision.merge_size**2

    def __call__(self, image: Image.Image, limit: int | None = None) -> tuple[np.ndarray, tuple[int, int]]:
        """Return the patches and their grid, at the size that the processor picks within `limit`."""
        return self._patches(image, **self._settings(limit))

    def at_grid(self, image: Image.Image, grid: tuple[int, int]) -> np.ndarray:
        """Return the patches of the image once it is resized to this grid, whatever its own shape is."""
        height, width = (side * self._vision.patch_size for side in grid)
        return self._patches(image.resize((width, height), self._processor.resample), do_resize=False)[0]

    def _settings(self, limit: int | None) -> dict[str, Any]:
        if limit is None:
            return {}
        # Despite their names, these are the least and the most pixels in the whole image.
        own, pixels = self._processor.size, limit * (self._vision.patch_size * self._vision.merge_size) ** 2
        return {"size": {name: min(own[name], pixels) for name in ("shortest_edge", "longest_edge")}}

    def _patches(self, image: Image.Image, **settings: Any) -> tuple[np.ndarray, tuple[int, int]]:
        with processing("image"):
            pixels, (down, across) = self._unpacked(self._processor(image, **settings))
        if pixels.shape != (expected := self._vision.pixel_shape((down, across))):
            raise InputError(
                f"The checkpoint's image processor gives patches of {list(pixels.shape)}, but its tower "
                f"takes {list(expected)}. Correct its preprocessor_config.json."
            )
        return pixels, (down, across)

    def _unpacked(self, made: Any) -> tuple[np.ndarray, tuple[int, int]]:
        _, down, across = map(int, made["image_grid_thw"][0])
        return np.asarray(made["pixel_values"], np.float32), (down, across)


class PooledGridProcessor(GridProcessor):
    """Does the same for Gemma 4, whose processor scales each image to one of a few budgets of tokens."""

    def __init__(self, folder: Path, config: PreTrainedConfig, vision: VisionFacts) -> None:
        super().__init__(folder, config, vision)
        tokenizer = _tokenizer(folder)
        with processing("image"):
            self.replacement = (
                tokenizer.image_token,
                tokenizer.boi_token + tokenizer.image_token + tokenizer.eoi_token,
            )

    def tokens(self, height: int, width: int, limit: int | None = None) -> int:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        vision = self._vision
        with processing("image"):
            patches = self._settings(limit)["max_soft_tokens"] * vision.merge_size**2
            size = get_aspect_ratio_preserving_size(
                height, width, vision.patch_size, patches, vision.merge_size
            )
        return vision.tokens(vision.grid(*size))

    def _settings(self, limit: int | None) -> dict[str, Any]:
        budget = self._processor.max_soft_tokens
        while limit and budget > max(limit, _LEAST_BUDGET):
            budget //= 2
        return {"max_soft_tokens": budget}

    def _unpacked(self, made: Any) -> tuple[np.ndarray, tuple[int, int]]:
        """Drop the patches that pad the image to its budget, and put those of each token together."""
        across, down = (int(last) + 1 for last in np.asarray(made["image_position_ids"][0]).max(0))
        order = merge_order((down, across), self._vision.merge_size)
        return np.asarray(made["pixel_values"][0], np.float32)[order], (down, across)


class Tiles(NamedTuple):
    """What a processor makes of one image."""

    token_ids: list[int]
    """The tokens that take the place of one image token."""
    pixels: np.ndarray
    replacement: tuple[str, str] | None
    """The image's mark in a prompt and the text that replaces it, if the mark is not the image token."""


class TileProcessor:
    """Fits an image to the tiles that a tower takes, and gives the tokens that stand for it in a prompt."""

    def __init__(self, folder: Path, config: PreTrainedConfig, *, split: bool) -> None:
        """Without `split`, an image is one tile, even where the checkpoint would cut it into several."""
        tokenizer, pixels = _tokenizer(folder), _image_processor(folder, config)
        self._image_token_id = config.image_token_id
        self._lock = threading.Lock()
        """transformers' tokenizers change themselves as they encode."""
        self._settings = {} if split else {name: False for name in _SPLITTING if hasattr(pixels, name)}
        with processing("image"):
            name = PROCESSOR_MAPPING_NAMES[config.model_type]
            kind = _without_video(getattr(transformers, _SAME_FOR_IMAGES.get(name, name)))
            self._processor = kind.from_dict(
                kind.get_processor_dict(folder)[0],
                image_processor=pixels,
                tokenizer=tokenizer,
                video_processor=None,
            )

    def __call__(self, image: Image.Image) -> Tiles:
        processor, replacement = self._processor, None
        with processing("image"), self._lock:
            made = processor(
                images=[image], text=[processor.image_token], add_special_tokens=False, **self._settings
            )
            if processor.tokenizer.convert_tokens_to_ids(processor.image_token) != self._image_token_id:
                (text,) = processor.tokenizer.batch_decode(
                    made["input_ids"], clean_up_tokenization_spaces=False
                )
                replacement = processor.image_token, text
            ids = list(map(int, made["input_ids"][0]))
            return Tiles(ids, np.asarray(made["pixel_values"], np.float32), replacement)


def _without_video(kind: Any) -> Any:
    """Return a processor class that does without its video processor, which would need torchvision."""
    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})


@contextmanager
def processing(medium: str) -> Iterator[None]:
    """Make an `InputError` of what a processor raises, which is whatever a bad setting happens to cause."""
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise InputError(f"The checkpoint's {medium} processor fails ({cause}).") from error
