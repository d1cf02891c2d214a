"""Reads and constrains tool calls that are written as JSON."""

import json
from collections.abc import Mapping

from pipeline.server.replies.schemas import json_rule
from pipeline.server.replies.tool_calls import Function, ToolCall, json_or


class JsonFormat:
    """`{"name": "f", "arguments": {"x": 1}}`, as Qwen2.5, Qwen3, Qwen3-Next and Qwen3-VL write it."""

    rules = ""

    def parse(self, text: str, functions: Mapping[str, Function]) -> ToolCall | None:
        match json_or(text, None):
            case {"name": str(name), **rest}:
                arguments = rest.get("arguments", {})
                if isinstance(arguments, str):
                    arguments = json_or(arguments, None)
                return ToolCall(name, arguments) if isinstance(arguments, dict) else None
        return None

    def grammar(self, function: Function) -> str:
        opening = json.dumps(f'{{"name": "{function.name}", "arguments": ')
        arguments = json_rule({**function.parameters, "type": "object"}, strict=function.strict)
        return f'{opening} {arguments} "}}"'
