import io

import numpy as np
import pytest
from PIL import ExifTags, Image
from transformers import AutoImageProcessor

from stages.errors import InputError
from stages.lib.runtime import images
from stages.lib.runtime.images import read_image
from stages.lib.runtime.pictures import PictureReader

HEIGHT, WIDTH = 64, 96


def scene():
    """Smooth, so that lossy formats keep it, and with no symmetry."""
    down, across = np.mgrid[:HEIGHT, :WIDTH]
    return Image.fromarray(np.stack([3 * down, 2 * across, 250 - down - across], -1).astype(np.uint8))


def orientation(value):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = value
    return exif


def reread(tmp_path, image, name, **settings):
    image.save(tmp_path / name, **settings)
    return read_image(tmp_path / name)


def assert_alike(image, expected):
    assert (image.mode, image.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(image, float) - np.asarray(expected.convert("RGB"))).mean() < 3


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("RGB", "photo.JPG"),
        ("RGB", "a photo.webp"),
        ("RGB", "photo.avif"),
        ("RGB", "photo.bmp"),
        ("RGBA", "opaque.png"),
        ("L", "grey.jpg"),
        ("LA", "grey.png"),
        ("1", "scan.tiff"),
        ("P", "palette.gif"),
        ("CMYK", "print.jpg"),
        ("CMYK", "print.tiff"),
    ],
)
def test_common_modes_and_formats_are_read_as_rgb(tmp_path, mode, name):
    image = scene().convert(mode)
    assert_alike(reread(tmp_path, image, name), image)


def test_the_content_decides_the_format_and_not_the_name(tmp_path):
    assert_alike(reread(tmp_path, scene(), "download.jpg", format="WEBP"), scene())


@pytest.mark.parametrize("name", ["phone.jpg", "phone.webp", "phone.png"])
@pytest.mark.parametrize(("tag", "turn"), [(3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")])
def test_a_rotated_photo_is_set_upright(tmp_path, name, tag, turn):
    stored = scene().transpose(Image.Transpose[turn])
    assert_alike(reread(tmp_path, stored, name, exif=orientation(tag)), scene())


@pytest.mark.parametrize("name", ["logo.png", "logo.webp", "logo.gif"])
def test_what_is_transparent_is_white(tmp_path, name):
    image, expected = Image.new("RGBA", (64, 64), (0, 0, 0, 0)), Image.new("RGB", (64, 64), "white")
    for each in (image, expected):
        each.paste("blue", (0, 0, 32, 64))
    assert_alike(reread(tmp_path, image, name), expected)


@pytest.mark.parametrize("name", ["deep.png", "deep.tiff"])
def test_sixteen_bit_grey_is_scaled_and_not_clipped(tmp_path, name):
    grey = scene().convert("L")
    assert_alike(reread(tmp_path, Image.fromarray(np.asarray(grey, np.uint16) * 257), name), grey)


def test_pixels_of_no_known_range_are_refused(tmp_path):
    with pytest.raises(InputError, match="32-bit"):
        reread(tmp_path, Image.fromarray(np.full((8, 8), 0.5, np.float32)), "depth.tiff")


@pytest.mark.parametrize("kind", images.FORMATS)
def test_a_damaged_file_gives_an_image_or_a_message(tmp_path, kind):
    whole, path, random = io.BytesIO(), tmp_path / "damaged", np.random.default_rng(0)
    scene().save(whole, kind, exif=orientation(6))
    for _ in range(60):
        data = np.frombuffer(whole.getvalue(), np.uint8).copy()
        data[random.integers(0, min(200, len(data)), 3)] = random.integers(0, 256, 3)
        path.write_bytes(data)
        try:
            assert read_image(path).mode == "RGB"
        except InputError as error:
            assert str(path) in str(error)
    path.write_bytes(whole.getvalue()[: whole.tell() // 2])
    with pytest.raises(InputError, match="damaged"):
        read_image(path)


@pytest.mark.parametrize(("name", "message"), [("absent.png", "No such file"), (".", "Is a directory")])
def test_a_path_that_is_no_file_is_named(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        read_image(tmp_path / name)


@pytest.mark.parametrize("side", [12_248, 20_000], ids=["our limit", "Pillow's limit"])
def test_an_image_past_the_pixel_limit_is_refused_from_its_header(tmp_path, side):
    path = tmp_path / "huge.bmp"
    Image.new("1", (1, 1)).save(path)
    header = path.read_bytes()
    path.write_bytes(header[:18] + 2 * side.to_bytes(4, "little") + header[26:])
    with pytest.raises(InputError, match="more than 150,000,000 pixels"):
        read_image(path)


@pytest.mark.parametrize(
    ("size", "grid", "resized"),
    [
        ((354, 536), (22, 34), False),
        ((3000, 4000), (22, 34), True),
        ((4000, 3000), (34, 22), True),
        ((70, 70), (4, 4), False),
        ((1, 1), (4, 4), True),
    ],
)
def test_an_image_goes_to_the_nearest_compiled_size(model, facts, size, grid, resized):
    picture = PictureReader(model, facts, [(4, 4), (22, 34), (34, 22)]).open(Image.new("1", size[::-1]))
    assert picture.grid == grid
    assert (picture.note is not None and f"{16 * grid[0]} x {16 * grid[1]}" in picture.note) == resized


def test_pixel_values_are_those_of_transformers_own_resizing(model, facts):
    image = scene().resize((536, 354))
    expected = AutoImageProcessor.from_pretrained(model / "tokenizer")(image)["pixel_values"]
    np.testing.assert_array_equal(PictureReader(model, facts, [(22, 34)]).open(image).pixels, [expected])


def test_a_files_bytes_and_an_opened_image_are_read_as_the_file_is(tmp_path):
    expected = reread(tmp_path, scene(), "photo.png", exif=orientation(6))
    with Image.open(path := tmp_path / "photo.png") as opened:
        assert read_image(path.read_bytes()) == read_image(opened) == read_image(str(path)) == expected
        assert opened.size == expected.size[::-1]


@pytest.mark.parametrize(
    ("source", "message"),
    [(b"GIF89a", "damaged"), (Image.new("RGB", (0, 4)), "no pixels"), (np.zeros((4, 4, 3)), "not ndarray")],
    ids=["bytes", "empty", "array"],
)
def test_what_is_no_image_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        read_image(source)
