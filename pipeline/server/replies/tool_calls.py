"""Declares a tool call, and the formats in which models write one between `<tool_call>` and `</tool_call>`.

A format reads a call that the model wrote, and gives the grammar that lets it write only right ones.
Grammars are in llguidance's dialect of Lark.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import Field
from pydantic_core import from_json

from pipeline.server.bodies import Fields, JsonObject

CALL_START, CALL_END = "<tool_call>", "</tool_call>"


class Function(Fields):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str = ""
    parameters: JsonObject = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: JsonObject


class ToolFormat(Protocol):
    rules: str
    """The definitions that its grammars refer to."""

    def parse(self, text: str, functions: Mapping[str, Function]) -> ToolCall | None:
        """Return the call that the text spells, or None if it spells none."""

    def grammar(self, function: Function) -> str:
        """Return an expression that matches the calls of one function."""


def json_or(text: str, default: Any) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return default
