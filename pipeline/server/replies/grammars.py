"""Writes the grammar of a reply from the schema of its answer and the tools that it may call."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from pipeline.server.bodies import JsonObject
from pipeline.server.replies.parser import THINK_END, THINK_START, Thinking
from pipeline.server.replies.schemas import check_schemas, joined, json_rule
from pipeline.server.replies.tool_calls import CALL_END, CALL_START, Function, ToolCall, ToolFormat


@dataclass(frozen=True)
class ToolUse:
    """Says which functions a reply may call, and how."""

    format: ToolFormat
    functions: dict[str, Function]
    required: bool
    parallel: bool
    constrained: bool
    """Whether the request promises the client something that only a grammar can guarantee."""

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
