"""Turns photos, as people have them, into the pixel values of a compiled size."""

import math
import struct
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from stages.errors import InputError
from stages.lib.models.facts import TOKENIZER_FOLDER, VisionFacts
from stages.lib.runtime.spans import Grid

MAX_PIXELS = 150_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Pillow knows more, but some of its other readers start outside programs."""


@dataclass(frozen=True)
class Picture:
    """An image that has been read, with the compiled size at which the tower will see it."""

    image: Image.Image
    grid: Grid
    note: str | None
    """This tells the user that the image was resized. It is None for an image of a compiled size."""


def open_picture(path: Path, grids: Sequence[Grid], vision: VisionFacts) -> Picture:
    """Read an image, and choose the compiled size that is nearest to its own."""
    image = read_image(path)
    if (own := vision.grid(image.height, image.width)) in grids:
        return Picture(image, own, None)
    grid = min(grids, key=lambda grid: _distance(image, grid, vision.patch_size))
    height, width = (side * vision.patch_size for side in grid)
    note = (
        f"{path.name} is {image.height} x {image.width} (height x width), and was resized to the nearest "
        f"compiled size, {height} x {width}. List its size in image_sizes to use it as it is."
    )
    return Picture(image, grid, note)


def _distance(image: Image.Image, grid: Grid, patch_size: int) -> float:
    """Return how far a size is from the image's. A stretch loses more than scaling, so it counts double."""
    down, across = (
        math.log(own / side / patch_size) for own, side in zip(image.size[::-1], grid, strict=True)
    )
    return 2 * abs(down - across) + abs(down + across) / 2


def read_image(path: Path) -> Image.Image:
    """Return the image upright and in RGB, with white behind whatever is transparent."""
    too_large = f"{path} has more than {MAX_PIXELS:,} pixels. Scale it down first."
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            if image.mode in ("I", "F"):
                raise InputError(
                    f"{path} has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits."
                )
            image.load()
            return _as_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot read the image {path}: {error.strerror}.") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{path} is damaged, or not an image in one of: {', '.join(FORMATS)}.") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError, struct.error) as error:
        raise InputError(f"The image {path} is damaged ({error}). Save or copy it again.") from error


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow would clip these to 255 instead of scaling them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def load_processor(model: Path) -> Any:
    """Return the checkpoint's image processor, in its Pillow form."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    try:
        return Qwen2VLImageProcessorPil.from_pretrained(model / TOKENIZER_FOLDER)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"The checkpoint's image processor does not load ({error}).") from error


def pixel_values(processor: Any, image: Image.Image, grid: Grid) -> np.ndarray:
    """Return an RGB image as the vision program's input for `grid`, as [patches, values of a patch]."""
    height, width = (side * processor.patch_size for side in grid)
    resized = image.resize((width, height), Image.Resampling(processor.resample))
    return np.asarray(processor(resized, do_resize=False, return_tensors="np")["pixel_values"], np.float32)
