"""Reads photos, as people have them, into upright RGB images."""

import io
import struct
import warnings
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from stages.errors import InputError

ImageSource = str | Path | bytes | Image.Image
"""A file's path, a file's contents, or an image that Pillow has opened."""
MAX_PIXELS = 150_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Pillow knows more, but some of its other readers start outside programs."""


def image_name(source: ImageSource) -> str:
    """Return what a message calls the image, at the start of a sentence."""
    return f"The image {source}" if isinstance(source, str | Path) else "The image"


def read_image(source: ImageSource) -> Image.Image:
    """Return the image upright and in RGB, with white behind whatever is transparent."""
    name = image_name(source)
    too_large = f"{name} has more than {MAX_PIXELS:,} pixels. Scale it down first."
    try:
        with warnings.catch_warnings(action="ignore"), _opened(source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            if not image.width * image.height:
                raise InputError(f"{name} has no pixels.")
            if image.mode in ("I", "F"):
                raise InputError(
                    f"{name} has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits."
                )
            image.load()
            return _as_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot read the image {source!s}: {error.strerror}.") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{name} is damaged, or not an image in one of: {', '.join(FORMATS)}.") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError, struct.error) as error:
        raise InputError(f"{name} is damaged ({error}). Save or copy it again.") from error


def _opened(source: ImageSource) -> AbstractContextManager[Image.Image]:
    if isinstance(source, Image.Image):
        return nullcontext(source)
    if not isinstance(source, str | Path | bytes):
        raise InputError(
            f"An image is a path, a file's bytes or a Pillow image, not {type(source).__name__}."
        )
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow would clip these to 255 instead of scaling them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
