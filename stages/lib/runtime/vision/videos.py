"""Reads the frames of a video file with PyAV, which is FFmpeg. It reads that one file and nothing else."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stages.errors import InputError, install_extra

VideoSource = str | Path | bytes
"""A file's path, or a file's contents."""
MAX_SECONDS = 3600
MAX_FRAMES = 216_000
MAX_FRAME_PIXELS = 36_000_000
MAX_PIXELS = 40_000_000_000
"""Every frame has to be decoded, so this limit on their sum bounds the time. It is ten minutes of 1080p."""

_FORMATS = "MP4, MOV, WebM, MKV, AVI or GIF"
_CODECS = ("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mpeg2video", "mjpeg", "prores", "ffv1", "gif")
_OPTIONS = {
    # FFmpeg has further readers that follow a playlist to other files and to URLs.
    "format_whitelist": "mov,matroska,avi,gif",
    "protocol_whitelist": "none",
    "codec_whitelist": ",".join(_CODECS),
    "max_pixels": str(MAX_FRAME_PIXELS),
}
_SLACK = 0.1
"""A whole file's header and packets may disagree by this share, as where it was cut between key frames."""
_ASSUMED_FPS = 24


class VideoTooLargeError(InputError):
    """The video is past one of this module's limits."""


@dataclass(frozen=True)
class Footage:
    """What a video holds. The height and width are those of an upright frame."""

    frames: int
    fps: float
    height: int
    width: int

    @property
    def pixels(self) -> int:
        return self.frames * self.height * self.width


def video_name(source: VideoSource) -> str:
    """Return what a message calls the video, at the start of a sentence."""
    return "The video" if isinstance(source, bytes) else f"The video {source}"


def measure_video(source: VideoSource) -> Footage:
    """Count the frames, and refuse a file that is cut short or too large. Only one frame is decoded."""
    with _opened(source) as (container, stream):
        declared = (container.duration or 0) / 1e6
        _check_size(source, stream.frames, declared, stream.height * stream.width)
        frames, first, last, end = 0, np.inf, -np.inf, 0.0
        for packet in container.demux():
            if packet.is_corrupt:
                raise EOFError("a part of it is missing")
            if packet.size and packet.pts is not None:
                time = float(packet.pts * packet.time_base)
                end = max(end, time + float((packet.duration or 0) * packet.time_base))
                if packet.stream is stream and not packet.is_discard:
                    frames, first, last = frames + 1, min(first, time), max(last, time)
                    _check_size(source, frames, last - first, stream.height * stream.width)
        if not frames or end < declared * (1 - _SLACK):
            raise EOFError(f"it ends after {end:.1f} of its {declared:.1f} seconds")
        fps, measured = float(stream.average_rate or 0), (frames - 1) / (last - first or np.inf)
    if not abs(fps - measured) <= measured * _SLACK:  # A browser's recording gives no rate, or a wrong one.
        fps = measured
    (frame,) = read_frames(source, [0])
    footage = Footage(frames, fps or _ASSUMED_FPS, *frame.shape[:2])
    _check_size(source, frames, 0, footage.height * footage.width)
    return footage


def read_frames(source: VideoSource, indices: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the frames with these ascending indices, each upright and in RGB, as [height, width, 3]."""
    wanted, index, frame = Counter(indices), -1, None
    with _opened(source) as (container, stream):
        # A stream may change its size midway. It must not thereby get far round the limits.
        most = min(4 * max(stream.height * stream.width, 128**2), MAX_FRAME_PIXELS)
        stream.codec_context.options = {"max_pixels": str(most), "err_detect": "crccheck+explode"}
        for index, frame in enumerate(container.decode(stream)):
            if frame.is_corrupt:
                raise ValueError(f"frame {index} cannot be decoded")
            if index in wanted:
                yield from [_upright(frame)] * wanted.pop(index)
            if not wanted:
                return
        if frame is None or index < indices[-1] * (1 - _SLACK):
            raise EOFError(f"only {index + 1} of its frames can be decoded")
        yield from [_upright(frame)] * wanted.total()


def _upright(frame: Any) -> np.ndarray:
    """A phone stores its frames as the sensor saw them, and notes how it was held."""
    return np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))


def _check_size(source: VideoSource, frames: int, seconds: float, frame_pixels: int) -> None:
    for amount, limit, unit in (
        (seconds, MAX_SECONDS, "seconds"),
        (frames, MAX_FRAMES, "frames"),
        (frame_pixels, MAX_FRAME_PIXELS, "pixels in a frame"),
        (frames * frame_pixels, MAX_PIXELS, "pixels in all its frames"),
    ):
        if amount > limit:
            raise VideoTooLargeError(
                f"{video_name(source)} has more than {limit:,} {unit}. Shorten it, or scale it down."
            )


@contextmanager
def _opened(source: VideoSource) -> Iterator[tuple[Any, Any]]:
    """Yield the container and its video stream. Whatever is wrong with the file becomes an `InputError`."""
    try:
        import av
    except ImportError as error:
        raise InputError(f"A video needs PyAV. {install_extra('video')}") from error

    name, container = video_name(source), None
    try:
        # Given a name, FFmpeg would take it for a URL if it looked like one.
        with (
            io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file,
            av.open(file, "r", options=_OPTIONS, metadata_errors="ignore") as container,
        ):
            stream: Any = container.streams.best("video")
            if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
                raise InputError(f"{name} is damaged, or has no picture track.")
            if stream.codec_context is None or stream.codec_context.name not in _CODECS:
                raise InputError(f"{name} is in a codec that is not supported. Convert it to H.264.")
            if not stream.height * stream.width:  # FFmpeg may withhold a size that is past its limit.
                raise InputError(
                    f"{name} is damaged, or has more than {MAX_FRAME_PIXELS:,} pixels in a frame."
                )
            yield container, stream
    except InputError:
        raise
    except (av.FFmpegError, EOFError, ValueError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, FileNotFoundError | IsADirectoryError | PermissionError):
            raise InputError(f"Cannot read the video {source!s:.200}: {reason}.") from error
        if container is None:
            raise InputError(f"{name} is damaged, or is not {_FORMATS}.") from error
        raise InputError(f"{name} is damaged ({reason}). Save or copy it again.") from error
