import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from transformers import AutoImageProcessor

from stages.errors import InputError
from stages.lib.runtime.vision import images
from stages.lib.runtime.vision.images import read_image
from stages.lib.runtime.vision.pictures import PictureReader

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


@pytest.mark.parametrize("name", ["phone.png", "phone.tiff"])
@pytest.mark.parametrize("tag", range(10))
def test_each_orientation_is_applied_as_pillow_applies_it(tmp_path, name, tag):
    image = reread(tmp_path, scene(), name, exif=orientation(tag))
    with Image.open(tmp_path / name) as opened:
        assert image.tobytes() == ImageOps.exif_transpose(opened).tobytes()


def exif_with(*entries):
    """EXIF that says to turn the image, and has further entries of tag, type, count and value."""
    packed = [struct.pack("<HHI4s", *entry) for entry in ((0x112, 3, 1, b"\6"), *entries)]
    return b"Exif\0\0II*\0\10\0\0\0" + struct.pack("<H", len(packed)) + b"".join(packed) + bytes(4)


@pytest.mark.parametrize("name", ["odd.jpg", "odd.png", "odd.webp"])
@pytest.mark.parametrize(
    "entry",
    [(0x11A, 2, 3, b"72"), (0x128, 2, 3, b"in"), (0x213, 4, 1, b"\0\0\0\7"), (0x8769, 4, 1, b"\377\377")],
    ids=["text for a ratio", "text for a number", "a number too large", "a pointer to nowhere"],
)
def test_a_photo_with_an_odd_exif_tag_is_still_set_upright(tmp_path, name, entry):
    stored = scene().transpose(Image.Transpose.ROTATE_90)
    assert_alike(reread(tmp_path, stored, name, exif=exif_with(entry)), scene())


@pytest.mark.parametrize("name", ["odd.jpg", "odd.png", "odd.webp"])
@pytest.mark.parametrize(
    "metadata",
    [{"exif": b"Exif\0\0not a table"}, {"exif": b"Exif\0\0II*\0\10"}, {"icc_profile": b"no profile"}],
    ids=["no EXIF", "cut EXIF", "no ICC"],
)
def test_metadata_that_means_nothing_is_ignored(tmp_path, name, metadata):
    assert_alike(reread(tmp_path, scene(), name, **metadata), scene())


@pytest.mark.parametrize("before", [b"IDAT", b"IEND"])
@pytest.mark.parametrize(
    ("kind", "data", "checksum"),
    [
        (b"zTXt", b"workflow\0\0" + zlib.compress(bytes(2 << 20)), None),
        (b"iCCP", b"printer\0\0" + zlib.compress(bytes(2 << 20)), None),
        (b"iCCP", b"printer\0", None),
        (b"tEXt", b"Comment\0edited", 0),
        (b"tEXt", b"Raw profile type exif\0\n\n\nnot hex", None),
        (b"tEXt", b"transparency\0none", None),
        (b"pHYs", b"\0", None),
    ],
    ids=["long text", "long ICC", "empty ICC", "wrong checksum", "bad EXIF", "a name of Pillow's", "cut DPI"],
)
def test_a_png_with_an_odd_chunk_keeps_its_pixels(before, kind, data, checksum):
    scene().save(file := io.BytesIO(), "PNG")
    whole, at = file.getvalue(), file.getvalue().index(before) - 4
    checksum = zlib.crc32(kind + data) if checksum is None else checksum
    chunk = len(data).to_bytes(4) + kind + data + checksum.to_bytes(4)
    assert read_image(whole[:at] + chunk + whole[at:]).tobytes() == scene().tobytes()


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


@pytest.mark.parametrize("size", [(354, 536), (481, 97), (9, 13), (48, 80), (1200, 900)])
def test_with_free_shapes_any_size_is_prepared_by_the_checkpoints_processor(model, facts, size):
    image, reader = scene().resize(size[::-1]), PictureReader(model, facts, None)
    expected = AutoImageProcessor.from_pretrained(model / "tokenizer")(image)
    picture = reader.open(image, reader.token_limit([image], 2000))
    np.testing.assert_array_equal(picture.pixels, [expected["pixel_values"]])
    assert (picture.grid, picture.note) == (tuple(expected["image_grid_thw"][0][1:]), None)


def test_images_that_overflow_the_context_are_scaled_down_in_their_own_shape(model, facts):
    large, small, reader = scene().resize((1600, 800)), scene(), PictureReader(model, facts, None)
    assert reader.token_limit([large, small], 1250 + 6) is None
    assert {reader.token_limit([large, small], room) for room in (134, 170, 200)} == {128}
    size = {"shortest_edge": 1024, "longest_edge": 128 * 32**2}
    expected = AutoImageProcessor.from_pretrained(model / "tokenizer", size=size)(large)["pixel_values"]
    picture = reader.open(large, 128)
    np.testing.assert_array_equal(picture.pixels, [expected])
    assert "ctx_len, 256 x 512" in picture.note and "1250 tokens" in picture.note
    assert (reader.open(small, 128).grid, reader.open(small, 128).note) == ((4, 6), None)


def test_an_image_is_scaled_down_to_what_the_device_takes(model, facts):
    large, reader = scene().resize((1600, 800)), PictureReader(model, facts, None, max_patches=800)
    picture = reader.open(large, reader.token_limit([large], 2000))
    assert picture.grid == (20, 40) and "the most that this device takes, 320 x 640" in picture.note
    assert reader.token_limit([large], 199) == 128
    assert reader.open(scene(), reader.token_limit([scene()], 2000)).note is None


def test_a_shape_that_the_processor_refuses_is_refused_with_its_reason(model, facts):
    with pytest.raises(InputError, match="aspect ratio"):
        PictureReader(model, facts, None).token_limit([Image.new("1", (900, 2))], 100)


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
