"""The two ways in which Qwen's models write a call between `<tool_call>` and `</tool_call>`.

A format reads a call that the model wrote, and gives the grammar that lets it write only right ones.
Grammars are in llguidance's dialect of Lark.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic_core import from_json

from pipeline.server.bodies import Function, JsonObject
from pipeline.server.errors import unsupported
from pipeline.server.schemas import alternatives, joined, json_rule, member, type_of

CALL_START, CALL_END = "<tool_call>", "</tool_call>"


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


def tool_format(template: str) -> ToolFormat | None:
    """Return the format that a chat template teaches the model, if it is one of ours."""
    if CALL_START not in template:
        return None
    if "<function=" in template and "<parameter=" in template:
        return XmlFormat()
    return JsonFormat() if re.search(r'"arguments\\?"', template) else None


class JsonFormat:
    """`{"name": "f", "arguments": {"x": 1}}`, as Qwen2.5, Qwen3, Qwen3-Next and Qwen3-VL write it."""

    rules = ""

    def parse(self, text: str, functions: Mapping[str, Function]) -> ToolCall | None:
        match _json_or(text, None):
            case {"name": str(name), **rest}:
                arguments = rest.get("arguments", {})
                if isinstance(arguments, str):
                    arguments = _json_or(arguments, None)
                return ToolCall(name, arguments) if isinstance(arguments, dict) else None
        return None

    def grammar(self, function: Function) -> str:
        opening = json.dumps(f'{{"name": "{function.name}", "arguments": ')
        arguments = json_rule({**function.parameters, "type": "object"}, strict=function.strict)
        return f'{opening} {arguments} "}}"'


class XmlFormat:
    """`<function=f><parameter=x>1</parameter></function>`, as Qwen3.5 and Qwen3-Coder write it.

    A string stands there without quotes, so only the function's schema tells "1" from 1.
    """

    rules = r"bare_string[lazy]: /(?s:.*)<\/parameter>/"
    _CALL = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
    _PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
    _STRING_RULES = frozenset({"pattern", "format", "minLength", "maxLength", "allOf", "not"})

    def parse(self, text: str, functions: Mapping[str, Function]) -> ToolCall | None:
        if not (call := self._CALL.fullmatch(text)) or self._PARAMETER.sub("", call[2]).strip():
            return None
        schema = functions[call[1]].parameters if call[1] in functions else {}
        arguments = {
            name: _typed(value, alternatives(member(schema, "properties", name), schema))
            for name, value in self._PARAMETER.findall(call[2])
        }
        return ToolCall(call[1], arguments)

    def grammar(self, function: Function) -> str:
        opening = json.dumps(f"<function={function.name}>\n")
        return f'{opening} {joined(" ", self._parameters(function))} "</function>"'

    def _parameters(self, function: Function) -> Iterator[str]:
        schema = function.parameters
        required = schema["required"] if isinstance(schema.get("required"), list) else []
        for name in member(schema, "properties"):
            choices = alternatives(member(schema, "properties", name), schema)
            values = joined(" | ", (self._value(choice, function) for choice in choices))
            opening = json.dumps(f"<parameter={name}>\n")
            yield rf'({opening} ({values}) "\n")' + ("" if name in required else "?")

    def _value(self, schema: JsonObject, function: Function) -> str:
        if schema.get("type") != "string":
            keys = ("$defs", "definitions") if '"$ref"' in json.dumps(schema) else ()
            definitions = {key: member(function.parameters, key) for key in keys}
            return rf'{json_rule(schema | definitions, strict=function.strict)} "\n</parameter>"'
        if "const" in schema:
            return json.dumps(f"{schema['const']}\n</parameter>", ensure_ascii=False)
        if function.strict and (keywords := sorted(self._STRING_RULES & schema.keys())):
            raise unsupported(
                "tools",
                f"This model writes string arguments without quotes, so `{keywords[0]}` in {function.name} "
                "cannot be enforced. Leave that out, or `strict`.",
            )
        return "bare_string"


def _typed(text: str, schemas: list[JsonObject]) -> Any:
    """Return the value of a parameter. The template teaches Python's spelling of true, false and null."""
    value = _json_or({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text), text)
    types = [schema.get("type") for schema in schemas]
    if "string" not in types:
        return value
    fits = type_of(value) in types or (type_of(value) == "integer" and "number" in types)
    return value if fits and not isinstance(value, str) else text


def _json_or(text: str, default: Any) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return default
