"""The pieces that a reply is read into, and the message that they add up to."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

JsonObject = dict[str, Any]


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStart:
    """A call begins. Its `Arguments` follow, and then a `ToolCall` or a `BrokenCall`."""

    name: str


@dataclass(frozen=True)
class Arguments:
    """The next part of a call's arguments. The parts join to JSON, whatever the model's own format."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    """The call that began is whole."""

    name: str
    arguments: JsonObject


@dataclass(frozen=True)
class BrokenCall:
    """The call that began was cut off, or cannot be read. This is all that the model wrote of it."""

    text: str


Piece = str | Reasoning | CallStart | Arguments | ToolCall | BrokenCall
"""A plain string is content."""


def assistant_message(pieces: Iterable[Piece], id_prefix: str) -> JsonObject:
    """Return the message as chat templates take it. Its calls are numbered after the prefix."""
    content, reasoning = [], []
    calls: list[JsonObject] = []
    for piece in pieces:
        match piece:
            case str(text) | BrokenCall(text):
                content.append(text)
            case Reasoning(text):
                reasoning.append(text)
            case ToolCall(name, arguments):
                function = {"name": name, "arguments": arguments}
                calls.append({"id": f"{id_prefix}{len(calls)}", "type": "function", "function": function})
    more = {"reasoning_content": "".join(reasoning), "tool_calls": calls}
    return {"role": "assistant", "content": "".join(content)} | {name: x for name, x in more.items() if x}
