"""Turns a request's messages into a conversation. An image comes only from the request's own bytes."""

import base64
import math
import re

from pipeline.server.bodies import JsonObject, check_json
from pipeline.server.errors import ApiError
from pipeline.server.limits import Limits
from pipeline.server.openai.bodies import ChatBody, Message, TextPart
from stages.errors import InputError
from stages.lib.runtime.vision.images import ImageTooLargeError, image_size

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


def template_messages(body: ChatBody, limits: Limits) -> list[JsonObject]:
    """Return the messages as a chat template takes them."""
    if body.images > limits.max_images:
        raise ApiError(
            f"The request has {body.images} images, and the limit is {limits.max_images} (--max-images).",
            param="messages",
            code="too_many_images",
        )
    # The arguments of earlier calls are parsed for the template, so they have limits like the body's.
    arguments = (call.function.arguments for message in body.messages for call in message.tool_calls)
    check_json([text.encode() for text in arguments], "The text of the tool calls' arguments")
    return [_message(message, f"messages.{index}", limits) for index, message in enumerate(body.messages)]


def _message(message: Message, param: str, limits: Limits) -> JsonObject:
    if message.role != "assistant" and "content" not in message.model_fields_set:
        raise ApiError(f"{param} has no content.", param=f"{param}.content")
    fields = message.model_dump(exclude={"content", "tool_calls"}, exclude_none=True)
    fields["role"] = "system" if message.role == "developer" else message.role
    if message.tool_calls:
        fields["tool_calls"] = [call.model_dump() for call in message.tool_calls]
    texts = [part.text for part in message.content if isinstance(part, TextPart)]
    if len(texts) == len(message.content):
        return fields | {"content": "\n".join(texts)}
    parts = [
        part.model_dump()
        if isinstance(part, TextPart)
        else {"type": "image", "image": _image(part.image_url.url, f"{param}.content.{index}", limits)}
        for index, part in enumerate(message.content)
    ]
    return fields | {"content": parts}


def _image(url: str, param: str, limits: Limits) -> bytes:
    """Return the file that a data URL holds, once its header has shown that it is not too large."""
    if not (prefix := _DATA_URL.match(url)):
        raise ApiError(
            f"{param}: this server fetches no URL and opens no file. Send data:image/png;base64,...",
            param=param,
            code="invalid_image_url",
        )
    try:
        data = base64.b64decode(url[prefix.end() :])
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
    return data
