"""Reads photos, as people have them, into upright RGB images."""

import io
import struct
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from stages.errors import InputError

ImageSource = str | Path | bytes | Image.Image
"""A file's path, a file's contents, or an image that Pillow has opened."""
MAX_PIXELS = 150_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Pillow knows more, but some of its other readers start outside programs."""
Taken = TypeVar("Taken")

_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels. Scale it down first."
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError, LookupError, struct.error)
_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"eXIf", b"IEND")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What sets an image upright, for each EXIF orientation."""


class ImageTooLargeError(InputError):
    """The image has more than `MAX_PIXELS`."""


def image_name(source: ImageSource) -> str:
    """Return what a message calls the image, at the start of a sentence."""
    return f"The image {source}" if isinstance(source, str | Path) else "The image"


def image_size(source: ImageSource) -> tuple[int, int]:
    """Return the height and width that the image's header gives. Setting it upright may swap them."""
    return _read(source, lambda image: (image.height, image.width))


def read_image(source: ImageSource) -> Image.Image:
    """Return the image upright and in RGB, with white behind whatever is transparent."""
    return _read(source, lambda image: _as_rgb(_upright(image)))


def _read(source: ImageSource, take: Callable[[Image.Image], Taken]) -> Taken:
    """Return what `take` makes of the image. Whatever is wrong with the image becomes an `InputError`."""
    name = image_name(source)
    if not isinstance(source, ImageSource):
        raise InputError(
            f"An image is a path, a file's bytes or a Pillow image, not {type(source).__name__}."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            if isinstance(source, Image.Image):
                return take(_checked(source, name))
            with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
                try:
                    return take(_checked(Image.open(file, formats=FORMATS), name))
                except _DAMAGE:
                    if (bare := _png_without_metadata(file)) is None:
                        raise
                    return take(_checked(Image.open(bare, formats=FORMATS), name))
    except Image.DecompressionBombError as error:
        raise ImageTooLargeError(f"{name} {_TOO_LARGE}") from error
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot read the image {source!s}: {error.strerror}.") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{name} is damaged, or not an image in one of: {', '.join(FORMATS)}.") from error
    except _DAMAGE as error:
        raise InputError(f"{name} is damaged ({error}). Save or copy it again.") from error


def _checked(image: Image.Image, name: str) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise ImageTooLargeError(f"{name} {_TOO_LARGE}")
    if not image.width * image.height:
        raise InputError(f"{name} has no pixels.")
    if image.mode in ("I", "F"):
        raise InputError(f"{name} has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
    return image


def _png_without_metadata(file: BinaryIO) -> BinaryIO | None:
    """Return a PNG file without its text, colour profile and the like. Any other file gives None.

    Pillow gives up on a whole file if one such chunk is malformed, or unpacks to more than a megabyte.
    """
    file.seek(0)
    if file.read(len(_PNG)) != _PNG:
        return None
    bare = io.BytesIO()
    bare.write(_PNG)
    while len(header := file.read(8)) == 8:
        length = int.from_bytes(header[:4]) + 4  # A checksum follows the data.
        if header[4:] in _PNG_PICTURE_CHUNKS:
            bare.write(header + file.read(length))
        else:
            file.seek(length, io.SEEK_CUR)
    return bare


def _upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation. Pillow's own function also writes the tags anew, and fails on odd ones."""
    image.load()
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Malformed metadata raises whatever it happens to cause, and gives no orientation.
        turn = None
    return image if turn is None else image.transpose(turn)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow would clip these to 255 instead of scaling them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
