"""Declares what the server accepts. The module imports nothing heavy, since `--help` shows the defaults."""

from dataclasses import dataclass

from stages.errors import InputError


@dataclass(frozen=True)
class Limits:
    """Each field is also a flag of `serve`."""

    max_body_mb: int = 20
    max_images: int = 8
    max_image_megapixels: int = 25
    max_videos: int = 2
    max_video_megapixels: int = 4000
    """The pixels of all a video's frames, each of which has to be decoded. This is a minute of 1080p."""
    max_queue: int = 128
    """How many answers may wait for a slot. A request asks for `n` answers to each of its prompts."""
    client_timeout_s: int = 30
    """How long a client may take over its headers, or leave a response unread. A body gets twice as long."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value < (least := 1 if name in ("max_body_mb", "client_timeout_s") else 0):
                raise InputError(f"--{name.replace('_', '-')} is {value}. Give {least} or more.")
