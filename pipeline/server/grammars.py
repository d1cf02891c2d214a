"""Writes the grammar of a reply from a request's `response_format`, `tools` and `tool_choice`."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from pipeline.server.bodies import AllowedTools, ChatBody, Function, JsonObject, Tool, ToolMode
from pipeline.server.errors import ApiError, unsupported
from pipeline.server.replies import THINK_END, THINK_START, Thinking
from pipeline.server.schemas import check_schemas, joined, json_rule
from pipeline.server.tool_formats import CALL_END, CALL_START, ToolCall, ToolFormat, tool_format


@dataclass(frozen=True)
class ToolUse:
    """Says which functions a reply may call, and how."""

    format: ToolFormat
    functions: dict[str, Function]
    required: bool
    parallel: bool
    constrained: bool
    """Whether the request promises the client something that only a grammar can guarantee."""

    @classmethod
    def of(cls, body: ChatBody, template: str) -> "ToolUse | None":
        """Return what a request asks for, or None if its reply may call nothing."""
        functions = {tool.function.name: tool.function for tool in body.tools}
        parallel, names = body.parallel_tool_calls, list(functions)
        match body.tool_choice:
            case Tool(function=function):
                mode, names, parallel = "required", [function.name], False
            case AllowedTools(allowed_tools=subset):
                mode, names = subset.mode, [tool.function.name for tool in subset.tools]
            case ToolMode():
                mode = body.tool_choice.type
        if mode == "none" or (mode == "auto" and not names):
            return None
        if not names or not functions.keys() >= set(names):
            raise ApiError("`tool_choice` asks for a function that `tools` lacks.", param="tool_choice")
        if (format := tool_format(template)) is None:
            raise unsupported(
                "tools",
                "This model's chat template has neither of Qwen's formats for tool calls. Leave out `tools`.",
            )
        allowed = {name: functions[name] for name in names}
        is_free = mode == "auto" and parallel and allowed == functions
        constrained = not is_free or any(function.strict for function in allowed.values())
        return cls(format, allowed, mode == "required", parallel, constrained)

    def parse(self, text: str) -> ToolCall | None:
        return self.format.parse(text, self.functions)


def reply_grammar(
    schema: JsonObject | None,
    tools: ToolUse | None,
    thinking: Thinking,
    token_of: Callable[[str], int | None],
) -> str | None:
    """Return the grammar in llguidance's Lark, or None if the model may write anything.

    `token_of` gives the special token that spells a marker such as `<think>`, if the tokenizer has one.
    """
    if schema is None and not (tools and tools.constrained):
        return None
    functions = list(tools.functions.values()) if tools else []
    check_schemas([schema or {}, *(function.parameters for function in functions)])

    def marker(text: str) -> str:
        return json.dumps(text) if (token := token_of(text)) is None else f"<[{token}]>"

    def through(name: str, text: str) -> list[str]:
        """Return the rules for free text, in which the marker is not spelt, and for that with the marker."""
        free = f'{name.upper()}: ANYTHING & ~(ANYTHING "{text}" ANYTHING)'
        if token_of(text) is None:
            return [free, f"through_{name}[lazy]: ANYTHING {marker(text)}"]
        return [free, f"through_{name}: {name.upper()} {marker(text)}"]

    reasoning = {
        Thinking.NEVER: "",
        Thinking.OPTIONAL: rf'({marker(THINK_START)} through_thought "\n\n")?',
        Thinking.BEGUN: r'through_thought "\n\n"',
    }
    rules = [f"start: {reasoning[thinking]} answer", "ANYTHING: /(?s:.*)/", *through("thought", THINK_END)]
    content = "PROSE" if schema is None else json_rule(schema)
    if tools is None:
        return "\n".join([*rules, f"answer: {content}"])
    calls = joined(" | ", map(tools.format.grammar, functions))
    opening = "through_prose" if schema is None and not tools.required else marker(CALL_START)
    more = rf'("\n" {marker(CALL_START)} call)*' if tools.parallel else ""
    rules += [
        f"answer: {opening} call {more}" + ("" if tools.required else f" | {content}"),
        rf'call: "\n" ({calls}) "\n" {marker(CALL_END)}',
        *through("prose", CALL_START),
        tools.format.rules,
    ]
    return "\n".join(rules)
