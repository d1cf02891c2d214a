"""Declares a request's messages in no API's form, and turns them into those that a chat template takes.

An image or a video comes only from the request's own bytes.
"""

import base64
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from pipeline.server.bodies import JsonObject, check_json
from pipeline.server.errors import ApiError
from pipeline.server.limits import Limits
from stages.errors import InputError
from stages.lib.runtime.vision.images import ImageSource, ImageTooLargeError, image_size, read_image
from stages.lib.runtime.vision.videos import VideoTooLargeError, measure_video

LOW_DETAIL = (512, 512)
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


@dataclass(frozen=True)
class Image:
    url: str
    param: str
    """Where the request has it, for an error."""
    is_low_detail: bool = False


@dataclass(frozen=True)
class VideoClip:
    url: str
    param: str


Part = str | Image | VideoClip


@dataclass(frozen=True)
class PastCall:
    id: str
    name: str
    arguments: str | JsonObject


@dataclass
class Message:
    role: str
    parts: list[Part] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[PastCall] = field(default_factory=list)
    name: str | None = None
    call_id: str | None = None
    """The call whose result a tool's message gives."""


def count_parts(messages: Sequence[Message], *kinds: type) -> int:
    return sum(isinstance(part, kinds) for message in messages for part in message.parts)


def template_messages(messages: Sequence[Message], limits: Limits, param: str) -> list[JsonObject]:
    """Return the messages as a chat template takes them."""
    for kind, name, limit in ((Image, "images", limits.max_images), (VideoClip, "videos", limits.max_videos)):
        if (count := count_parts(messages, kind)) > limit:
            raise ApiError(
                f"The request has {count} {name}, and the limit is {limit} (--max-{name}).",
                param=param,
                code=f"too_many_{name}",
            )
    # The arguments of earlier calls are parsed for the template, so they have limits like the body's.
    arguments = (call.arguments for message in messages for call in message.calls)
    texts = [text.encode() for text in arguments if isinstance(text, str)]
    check_json(texts, "The text of the tool calls' arguments")
    return [_template_message(message, limits) for message in messages]


def _template_message(message: Message, limits: Limits) -> JsonObject:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.calls
    ]
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": _content(message.parts, limits),
        "name": message.name,
        "reasoning_content": "\n".join(message.thoughts) or None,
        "tool_calls": calls or None,
        "tool_call_id": message.call_id,
    }


def _content(parts: Sequence[Part], limits: Limits) -> str | list[JsonObject]:
    if len(texts := [part for part in parts if isinstance(part, str)]) == len(parts):
        return "\n".join(texts)
    return [_part(part, limits) for part in parts]


def _part(part: Part, limits: Limits) -> JsonObject:
    if isinstance(part, Image):
        return {"type": "image", "image": _image(part, limits)}
    if isinstance(part, VideoClip):
        return {"type": "video", "video": _video(part, limits)}
    return {"type": "text", "text": part}


def _base64_in(url: str, param: str, media_type: str) -> str:
    if not (prefix := _DATA_URL.match(url)):
        raise ApiError(
            f"{param}: this server fetches no URL and opens no file. Send data:{media_type};base64,...",
            param=param,
            code=f"invalid_{media_type.partition('/')[0]}_url",
        )
    return url[prefix.end() :]


def _video(clip: VideoClip, limits: Limits) -> bytes:
    """Return what a data URL holds, once its frames have been counted and are not too many to decode."""
    encoded = _base64_in(clip.url, clip.param, "video/mp4")
    try:
        pixels = measure_video(data := base64.b64decode(encoded)).pixels
    except (InputError, ValueError) as error:
        code = "video_too_large" if isinstance(error, VideoTooLargeError) else "invalid_video"
        raise ApiError(f"{clip.param} cannot be read. {error}", param=clip.param, code=code) from None
    if pixels > limits.max_video_megapixels * 1e6:
        raise ApiError(
            f"{clip.param} has more than {limits.max_video_megapixels} megapixels in all its frames "
            "(--max-video-megapixels). Shorten it, or scale it down.",
            param=clip.param,
            code="video_too_large",
        )
    return data


def _image(image: Image, limits: Limits) -> ImageSource:
    """Return what a data URL holds, once its header has shown that it is not too large."""
    encoded, param = _base64_in(image.url, image.param, "image/png"), image.param
    try:
        data = base64.b64decode(encoded)
        fits = math.prod(image_size(data)) <= limits.max_image_megapixels * 1e6
    except ImageTooLargeError:
        fits = False
    except (InputError, ValueError) as error:
        message = f"{param} is not the base64 of an image that can be read. {error}"
        raise ApiError(message, param=param, code="invalid_image") from None
    if not fits:
        raise ApiError(
            f"{param} has more than {limits.max_image_megapixels} megapixels (--max-image-megapixels). "
            "Scale it down.",
            param=param,
            code="image_too_large",
        )
    if not image.is_low_detail:
        return data
    (smaller := read_image(data)).thumbnail(LOW_DETAIL)
    return smaller
