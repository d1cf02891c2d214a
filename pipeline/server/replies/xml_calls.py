"""Reads and constrains tool calls that are written as XML."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.server.bodies import JsonObject
from pipeline.server.errors import unsupported
from pipeline.server.replies.schemas import alternatives, joined, json_rule, member, type_of
from pipeline.server.replies.tool_calls import Function, ToolCall, json_or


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
    value = json_or({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text), text)
    types = [schema.get("type") for schema in schemas]
    if "string" not in types:
        return value
    fits = type_of(value) in types or (type_of(value) == "integer" and "number" in types)
    return value if fits and not isinstance(value, str) else text
