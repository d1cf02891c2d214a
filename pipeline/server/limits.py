"""Declares what the server accepts. The module imports nothing heavy, since `--help` shows the defaults."""

from dataclasses import dataclass

from stages.errors import InputError


@dataclass(frozen=True)
class Limits:
    """Each field is also a flag of `serve`, and its docstring is that flag's help."""

    max_body_mb: int = 20
    """A request's body may have this many megabytes, and a larger one gets 413.

    Once the bodies in memory are 8 times this, one of over 64 KiB gets 429.
    """
    max_images: int = 8
    """A request may have this many images."""
    max_image_megapixels: int = 25
    """An image may have this many megapixels. A larger one is refused before it is decoded."""
    max_videos: int = 2
    """A request may have this many videos."""
    max_video_megapixels: int = 4000
    """All the frames of a video may have this many megapixels together. A minute of 1080p has about 4000."""
    max_queue: int = 128
    """This many answers may wait for each model's slots, and a further request gets 429.

    A request counts `n` answers for each of its prompts, but never more than half of the room.
    """
    client_timeout_s: int = 30
    """A client may take this many seconds to send its headers, or to read each part of a response.

    A body gets twice as long. Then the connection is closed.
    """

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value < (least := 1 if name in ("max_body_mb", "client_timeout_s") else 0):
                raise InputError(f"--{name.replace('_', '-')} is {value}. Give {least} or more.")
