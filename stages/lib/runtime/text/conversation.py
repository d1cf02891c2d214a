"""A conversation is messages with roles, and the other things that a chat template reads."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from stages.errors import InputError, UnsupportedError

Message = Mapping[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant"),
}
"""Data sets and other APIs call the usual roles by these names."""
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Video:
    """Tells a video apart from the images among which it is listed."""

    source: Any
    """A file's path or its bytes. None only marks a place."""

    def __post_init__(self) -> None:
        if not isinstance(self.source, str | Path | bytes | None):
            raise InputError(f"A video is a path or a file's bytes, not {type(self.source).__name__}.")


@dataclass(frozen=True)
class Conversation:
    """The messages that a model is to answer, in the form that transformers and OpenAI's API share."""

    messages: Sequence[Message]
    """Each has a `role` and a `content`, and may have more, such as `tool_calls`.

    A content is a text, or a list of parts: `{"type": "text", "text": ...}` and
    `{"type": "image", "image": ...}`, where an image is a path, a file's bytes or a Pillow image.
    In `{"type": "video", "video": ...}`, a video is a path or a file's bytes.
    """
    tools: Sequence[Mapping[str, Any]] | None = None
    """The JSON schemas of the functions that the model may call."""
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    """The template's own variables, such as `enable_thinking`."""

    def __post_init__(self) -> None:
        if not isinstance(self.messages, list | tuple) or not self.messages:
            raise InputError('Give a list of messages, such as [{"role": "user", "content": "Hi"}].')
        tools, arguments = _plain(self.tools, "The tools"), _plain(self.template_arguments, "The arguments")
        if tools is not None and not (isinstance(tools, list) and all(type(each) is dict for each in tools)):
            raise InputError("The tools must be a list of JSON schemas, one for each function.")
        if not isinstance(arguments, dict) or arguments.keys() & {"messages", "tools"}:
            raise InputError("The template's arguments must map names to values, without messages or tools.")
        object.__setattr__(self, "messages", [_message(message) for message in self.messages])
        object.__setattr__(self, "tools", tools or None)
        object.__setattr__(self, "template_arguments", arguments)

    @property
    def images(self) -> list[Any]:
        """The images and `Video`s of all the messages, in order. An image part with no image gives None."""
        shown = (part for message in self.messages for part in parts(message) if is_media(part))
        return [Video(part.get("video")) if part["type"] == "video" else part.get("image") for part in shown]

    def showing(self, images: Sequence[Any]) -> Self:
        """Return the conversation with more images and `Video`s.

        They go to the parts that mark a place for one, and the rest to the start of the first user message.
        """
        if not images:
            return self
        waiting, messages = [*map(media_part, images)], [dict(message) for message in self.messages]

        def filled(part: dict[str, Any]) -> dict[str, Any]:
            at = next((at for at, each in enumerate(waiting) if part == {"type": each["type"]}), None)
            return part if at is None else waiting.pop(at)

        for message in messages:
            if not isinstance(message["content"], str):
                message["content"] = [*map(filled, message["content"])]
        if waiting:
            first = next((message for message in messages if message["role"] == "user"), messages[0])
            first["content"] = [*waiting, *parts(first)]
        return replace(self, messages=messages)


def usual_role(role: str) -> str:
    """Return the one of `ROLES` that is meant. Any other stays, since some templates have their own."""
    name = role.strip().lower()
    return name if name in ROLES else _OTHER_NAMES.get(name, role)


def parts(message: Message) -> list[dict[str, Any]]:
    """Return a message's content as a list of parts."""
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def is_media(part: Mapping[str, Any]) -> bool:
    return part["type"] in ("image", "video")


def media_part(shown: Any) -> dict[str, Any]:
    """Return the part of a message that shows an image or a `Video`."""
    kind, source = ("video", shown.source) if isinstance(shown, Video) else ("image", shown)
    return {"type": kind, kind: source}


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"The message {reprlib.repr(message)} has no field 'role'. Add it.")
    given = {name: value for name, value in message.items() if value is not None}
    content = given.pop("content", None)
    fields: dict[str, Any] = _plain(given, "A message") | {"role": usual_role(message["role"])}
    # Templates know a model's reasoning by two names.
    if reasoning := next((name for name in REASONING_FIELDS if name in fields), None):
        fields = {"thinking": fields[reasoning], **fields, "reasoning_content": fields[reasoning]}
    if isinstance(calls := fields.get("tool_calls"), list):
        fields["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    if content is None and not calls and not reasoning:
        raise InputError(f"A message of the {message['role']} has no field 'content'. Add it.")
    if isinstance(content, list | tuple):
        return fields | {"content": [_part(part) for part in content]}
    return fields | {"content": "" if content is None else _text(content)}


def _part(part: Any) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": text} | (str() as text):
            return {"type": "text", "text": _text(text)}
        case {"type": "image", "image": image} | {"type": "image", "path": image}:
            return {"type": "image", "image": image}
        case {"type": "video", "video": video} | {"type": "video", "path": video}:
            return media_part(Video(video))
        case {"type": "image" | "video" as kind, **rest} if not rest:
            return {"type": kind}
    raise UnsupportedError(
        f"A message has the part {reprlib.repr(part)}. "
        'Give {"type": "text", "text": ...}, {"type": "image", "image": ...} or {"type": "video", '
        '"video": ...}. No URL is ever fetched.'
    )


def _text(content: Any) -> str:
    if not isinstance(content, str):
        raise InputError(
            f"A message has the content {reprlib.repr(content)}. Give a text or a list of parts."
        )
    return valid_text(content)


def valid_text(text: str) -> str:
    """Return the text, unless it has half of a surrogate pair, as undecodable bytes become in Python."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError("The prompt has bytes that are not text. Give it in UTF-8.") from error
    return text


def _plain(value: Any, subject: str) -> Any:
    """Return a copy made of JSON's types, so that a template can reach no other object."""
    try:
        return json.loads(valid_text(json.dumps(value, ensure_ascii=False)))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{subject} must hold only what JSON can ({error}).") from error


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's format holds a tool call's arguments as JSON text, and chat templates expect a mapping."""
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        function = call["function"]
        if isinstance(arguments := json.loads(function["arguments"] or "{}"), dict):
            return call | {"function": function | {"arguments": arguments}}
    return call
