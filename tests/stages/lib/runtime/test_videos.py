"""Clips are read as people have them, and prepared as transformers' processor prepares them."""

import socket
import sys
from dataclasses import replace

import av
import numpy as np
import pytest
from PIL import Image

from stages.errors import InputError
from stages.lib.models.miniatures.tokenizer import SPECIAL_IDS
from stages.lib.runtime.prompts import listed, open_pictures, tokenize
from stages.lib.runtime.text.codec import TextCodec
from stages.lib.runtime.text.conversation import Video
from stages.lib.runtime.vision import videos
from stages.lib.runtime.vision.pictures import PictureReader
from stages.lib.runtime.vision.videos import Footage, VideoTooLargeError, measure_video, read_frames
from tests.support.checkpoints import edit_json
from tests.support.clips import drawn, processed, write_clip

IMAGE, VIDEO = SPECIAL_IDS["image_pad"], SPECIAL_IDS["video_pad"]
MARKS = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "clip.mp4", movflags="faststart")


@pytest.fixture(scope="module")
def prepare(model, facts):
    """Gives a prompt's tokens and pictures."""
    seeing = replace(facts, vision=replace(facts.vision, video_token_id=VIDEO))

    def run(prompt, shown=(), *, folder=model, ctx_len=4096, chat=True, grids=None, **device):
        reader, codec, asked = (
            PictureReader(folder, seeing, grids, **device),
            TextCodec(folder),
            listed([prompt]),
        )
        settings = {"chat": chat, "ctx_len": ctx_len, "max_new_tokens": 1}
        (pictures,) = open_pictures(asked, shown, reader, codec, seeing, **settings)
        return tokenize(asked[0], codec, seeing, pictures, chat=chat), pictures

    return run


def assert_as_processed(prepared, expected):
    ids, (picture,) = prepared
    np.testing.assert_array_equal(
        ids, expected["input_ids"][0].where(expected["input_ids"][0] != VIDEO, IMAGE)
    )
    np.testing.assert_array_equal(np.concatenate(picture.pixels), expected["pixel_values_videos"])


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *(("a.mov", codec) for codec in ("libx264", "libx265", "prores")),
        *(("a.webm", codec) for codec in ("libvpx", "libvpx-vp9", "libsvtav1")),
        *(("a.mkv", codec) for codec in ("ffv1", "mpeg2video")),
        *(("a.avi", codec) for codec in ("libx264", "mpeg4", "mjpeg")),
        ("a.gif", "gif"),
    ],
)
def test_each_format_gives_the_frames_that_were_drawn(tmp_path, name, codec):
    content = write_clip(tmp_path / name, 7, (64, 96), codec=codec).read_bytes()
    assert measure_video(content) == Footage(7, pytest.approx(10), 64, 96)
    originals = np.array(list(drawn(7, (64, 96))), float)
    nearest = [
        abs(originals - frame).mean((1, 2, 3)).argmin() for frame in read_frames(content, [0, 3, 3, 6])
    ]
    assert nearest == [0, 3, 3, 6]


def test_a_clip_from_an_upright_phone_is_set_upright(tmp_path, clip):
    turned = write_clip(tmp_path / "turned.mp4", rotation=-90)
    assert measure_video(turned) == Footage(25, 10, 100, 70)
    (upright,), (stored,) = read_frames(turned, [4]), read_frames(clip, [4])
    np.testing.assert_array_equal(upright, Image.fromarray(stored).transpose(Image.Transpose.ROTATE_270))


def test_a_clip_with_sound_that_was_trimmed_without_encoding_has_the_frames_that_play(tmp_path, clip):
    with av.open(clip) as whole, av.open(tmp_path / "trimmed.mp4", "w") as trimmed:
        picture, sound = trimmed.add_stream_from_template(whole.streams[0]), trimmed.add_stream("aac", 8000)
        silence = av.AudioFrame.from_ndarray(np.zeros((2, 40000), np.float32), "fltp")
        silence.sample_rate = 8000
        trimmed.mux([*sound.encode(silence), *sound.encode()])
        for packet in (each for each in whole.demux() if each.size):
            skipped = 5 * packet.duration  # These frames stay in the file, since later ones depend on them.
            packet.pts, packet.dts, packet.stream = packet.pts - skipped, packet.dts - skipped, picture
            trimmed.mux(packet)
    assert measure_video(tmp_path / "trimmed.mp4") == Footage(20, 10, 70, 100)
    np.testing.assert_equal([*read_frames(tmp_path / "trimmed.mp4", [0, 19])], [*read_frames(clip, [5, 24])])


def test_a_recording_with_no_length_in_its_header_is_counted(tmp_path):
    assert measure_video(write_clip(tmp_path / "a.webm", codec="libvpx", live="1")) == Footage(
        25, 10, 70, 100
    )


@pytest.mark.parametrize(
    ("frames", "size", "fps", "settings"),
    [
        (25, (70, 100), 10, {}),
        (3, (20, 60), 30, {}),
        (40, (200, 120), "30000/1001", {"fps": 5, "size": {"shortest_edge": 4096, "longest_edge": 65536}}),
        (8, (128, 128), 2, {"cap_pixels_per_frame": True, "max_video_tokens": 4, "image_mean": [0, 0.2, 1]}),
    ],
)
def test_tokens_and_pixels_are_the_processors(prepare, model_copy, tmp_path, frames, size, fps, settings):
    if settings:
        edit_json(model_copy / "tokenizer" / "video_preprocessor_config.json", **settings)
    path = write_clip(tmp_path / "clip.mp4", frames, size, fps)
    content = [{"type": "text", "text": "See "}, {"type": "video", "video": path}]
    prepared = prepare([{"role": "user", "content": content}], folder=model_copy)
    assert_as_processed(prepared, processed(model_copy / "tokenizer", content))
    assert prepared[1][0].note is None


def test_a_long_clip_gets_fewer_and_smaller_frames_to_fit_the_context(prepare, model, tmp_path):
    path = write_clip(tmp_path / "long.mp4", 30, (320, 480), 1)
    prepared = prepare("Why?", [Video(path)], ctx_len=400)
    content = [{"type": "video", "video": path}, {"type": "text", "text": "Why?"}]
    size = {"shortest_edge": 1024, "longest_edge": 256 * 2 * 32**2}
    assert_as_processed(prepared, processed(model / "tokenizer", content, size=size, max_frames=8))
    assert "8 frames of 192 x 288" in prepared[1][0].note and "30 frames of 320 x 480" in prepared[1][0].note


def test_frames_get_a_compiled_size_and_no_more_patches_than_the_device_takes(prepare, clip):
    ids, (picture,) = prepare("Why?", [Video(clip)], grids=[(22, 34), (34, 22)], ctx_len=400)
    assert (picture.grid, len(picture.pixels)) == ((22, 34), 1) and len(ids) < 400
    _, (picture,) = prepare("Why?", [Video(clip)], max_patches=16)
    assert (picture.grid, len(picture.pixels)) == ((2, 4), 3)


def test_a_video_goes_to_its_mark_in_messages_plain_text_and_token_ids(prepare, model, clip):
    shown = [Image.new("RGB", (64, 32)), Video(clip)]
    _, pictures = prepare([{"role": "user", "content": [{"type": "video"}, {"type": "image"}]}], shown)
    assert [picture.is_video for picture in pictures] == [True, False]
    ids, _ = prepare("Why?", shown, chat=False)
    np.testing.assert_array_equal(prepare(f"{MARKS['image']}{MARKS['video']}Why?", shown, chat=False)[0], ids)
    with pytest.raises(InputError, match="Mark the images first"):
        prepare(MARKS["video"] + MARKS["image"], shown, chat=False)
    expected = processed(model / "tokenizer", [{"type": "video", "video": clip}])
    assert_as_processed(prepare(expected["input_ids"][0].tolist(), shown[1:]), expected)
    with pytest.raises(InputError, match=r"1 video tokens .* runs of 6, 6, 6"):
        prepare([1, VIDEO], shown[1:])


def test_a_mark_that_a_message_spells_stays_text(prepare, clip):
    content = [MARKS["video"], {"type": "video", "video": clip}]
    ids, _ = prepare([{"role": "user", "content": content}])
    assert np.count_nonzero(ids == SPECIAL_IDS["vision_start"]) == 3 and VIDEO not in ids


def test_what_cannot_take_a_video_says_so(prepare, model, facts, clip, monkeypatch):
    with pytest.raises(InputError, match="this build takes none"):
        PictureReader(model, facts, None).open(Video(clip))
    with pytest.raises(InputError, match="video part with no video"):
        prepare([{"role": "user", "content": [{"type": "video"}]}])
    with pytest.raises(InputError, match="not list"):
        prepare([{"role": "user", "content": [{"type": "video", "video": [clip]}]}])
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r"pip install .*\[video\]"):
        measure_video(clip)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.7])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name, kept):
    content = write_clip(tmp_path / name, codec="mpeg4", movflags="faststart").read_bytes()
    with pytest.raises(InputError, match="is damaged"):
        measure_video(content[: int(len(content) * kept)])


def test_frames_that_are_overwritten_are_refused(clip):
    content = bytearray(clip.read_bytes())
    content[-400:-200] = np.random.default_rng(0).bytes(200)
    with pytest.raises(InputError, match="is damaged"):
        list(read_frames(bytes(content), [0, 24]))


def test_what_is_no_clip_is_refused(tmp_path):
    with av.open(tmp_path / "sound.mkv", "w") as container:
        stream = container.add_stream("pcm_s16le", 8000, layout="mono")
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), layout="mono")
        sound.sample_rate = 8000
        container.mux(stream.encode(sound))
    write_clip(tmp_path / "old.avi", 2, codec="msmpeg4v2")
    reasons = {
        "sound.mkv": "no picture track",
        "old.avi": "Convert it to H.264",
        "none": "No such",
        "": "direc",
    }
    for name, reason in reasons.items():
        with pytest.raises(InputError, match=reason):
            measure_video(tmp_path / name)


def test_a_clip_past_a_limit_is_refused_before_any_frame_is_decoded(tmp_path, clip, monkeypatch):
    monkeypatch.delattr(videos, "read_frames")
    with pytest.raises(VideoTooLargeError, match="3,600 seconds"):
        measure_video(write_clip(tmp_path / "long.mp4", 5, fps="1/1000"))
    unannounced = write_clip(tmp_path / "live.webm", codec="libvpx", live="1")
    for limit in ("MAX_SECONDS", "MAX_FRAMES", "MAX_FRAME_PIXELS", "MAX_PIXELS"):
        for source in (clip, unannounced):
            with monkeypatch.context() as patch, pytest.raises(VideoTooLargeError, match="more than 2 "):
                patch.setattr(videos, limit, 2)
                measure_video(source)


def test_no_url_or_other_file_is_opened(tmp_path, clip, monkeypatch):
    monkeypatch.chdir(clip.parent)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/clip.mp4"
        playlists = {
            "a.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{url}\n#EXT-X-ENDLIST\n",
            "a.ffconcat": "ffconcat version 1.0\nfile clip.mp4\n",
        }
        for name, text in playlists.items():
            (clip.parent / name).write_text(text)
            with pytest.raises(InputError, match="is not MP4"):
                measure_video(name)
        with pytest.raises(InputError, match="No such file"):
            measure_video(url)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    with av.open("a.ffconcat") as unguarded:  # FFmpeg itself would have followed it.
        assert next(unguarded.decode()).width == 100
