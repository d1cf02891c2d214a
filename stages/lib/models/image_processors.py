"""Opens a checkpoint's own image processor in transformers, in the form that needs only Pillow."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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

# SmolVLM's processor is Idefics3's with video added, for which it demands a further package.
_SAME_FOR_IMAGES = {"SmolVLMProcessor": "Idefics3Processor"}
_SPLITTING = ("do_image_splitting", "crop_to_patches")


def _image_processor(folder: Path, config: PreTrainedConfig) -> Any:
    """Return the object that turns an image into pixel values. `folder` holds its settings."""
    with processing("image"):
        return AutoImageProcessor.from_pretrained(
            folder, config=config, backend="pil", trust_remote_code=False
        )


class GridProcessor:
    """Scales an image and cuts it into a grid of patches, for a tower that takes a grid of any size."""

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
            made = self._processor(image, **settings)
            pixels = np.asarray(made["pixel_values"], np.float32)
            _, down, across = map(int, made["image_grid_thw"][0])
        if pixels.shape != (expected := self._vision.pixel_shape((down, across))):
            raise InputError(
                f"The checkpoint's image processor gives patches of {list(pixels.shape)}, but its tower "
                f"takes {list(expected)}. Correct its preprocessor_config.json."
            )
        return pixels, (down, across)


class TileProcessor:
    """Fits an image to the tiles that a tower takes, and gives the tokens that stand for it in a prompt."""

    def __init__(self, folder: Path, config: PreTrainedConfig, *, split: bool) -> None:
        """Without `split`, an image is one tile, even where the checkpoint would cut it into several."""
        if (text := TextFacts.read(folder)).problem:
            raise InputError(text.problem)
        pixels = _image_processor(folder, config)
        self._lock = threading.Lock()
        """transformers' tokenizers change themselves as they encode."""
        self._settings = {} if split else {name: False for name in _SPLITTING if hasattr(pixels, name)}
        with processing("image"):
            name = PROCESSOR_MAPPING_NAMES[config.model_type]
            kind = _without_video(getattr(transformers, _SAME_FOR_IMAGES.get(name, name)))
            self._processor = kind.from_dict(
                kind.get_processor_dict(folder)[0],
                image_processor=pixels,
                tokenizer=open_tokenizer(folder, class_name=text.tokenizer_class),
                video_processor=None,
            )

    def __call__(self, image: Image.Image) -> tuple[list[int], np.ndarray]:
        """Return the tokens that take the place of one image token, and the pixels of all the tiles."""
        processor = self._processor
        with processing("image"), self._lock:
            made = processor(
                images=[image], text=[processor.image_token], add_special_tokens=False, **self._settings
            )
            return list(map(int, made["input_ids"][0])), np.asarray(made["pixel_values"], np.float32)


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
