"""Declares a request of /v1/messages, and translates it to a chat."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from pipeline.server.bodies import Fields, Items, JsonObject, text_as
from pipeline.server.generation.bodies import MostTokens, Stops
from pipeline.server.generation.chat import (
    Chat,
    ConversationBody,
    FunctionFields,
    ToolChoice,
    thinking_switches,
)
from pipeline.server.generation.messages import Image, Message, Part, PastCall

_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
"""Claude Code opens its system text with this line, which changes each time and would spoil the prefix."""


def _clients_own(tools: Any) -> Any:
    """Agents offer tools that Anthropic itself defines, such as a web search. They are left out."""
    if not isinstance(tools, list):
        return tools
    return [tool for tool in tools if not isinstance(tool, dict) or tool.get("type") in (None, "custom")]


class Block(Fields):
    IGNORED = {"cache_control", "citations", "signature", "data", "caller", "parsed_output"}


class TextBlock(Block):
    type: Literal["text"]
    text: str


class ImageSource(Fields):
    IGNORED = {"media_type"}
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class ImageBlock(Block):
    type: Literal["image"]
    source: ImageSource


class ThinkingBlock(Block):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class ToolResultBlock(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        Items[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]], text_as("text")
    ] = []
    is_error: bool = False


def _part(block: TextBlock | ImageBlock, param: str) -> Part:
    if isinstance(block, TextBlock):
        return block.text
    return Image(
        block.source.url if block.source.type == "url" else f"data:;base64,{block.source.data}", param
    )


AnyBlock = TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Annotated[AnyBlock, Field(discriminator="type")]], text_as("text")]

    def translated(self, param: str) -> Iterator[Message]:
        """Yield a message for each tool's result, and then one for the rest."""
        rest, has_results = Message(self.role), False
        for index, block in enumerate(self.content):
            place = f"{param}.content.{index}"
            match block:
                case ThinkingBlock():
                    rest.thoughts.append(block.thinking)
                case ToolUseBlock():
                    rest.calls.append(PastCall(block.id, block.name, block.input))
                case ToolResultBlock():
                    parts = [_part(each, f"{place}.content.{at}") for at, each in enumerate(block.content)]
                    has_results = True
                    yield Message(
                        "tool", ["Error:", *parts] if block.is_error else parts, call_id=block.tool_use_id
                    )
                case _:
                    rest.parts.append(_part(block, place))
        if rest.parts or not has_results:
            yield rest


class Tool(FunctionFields):
    IGNORED = {"type", "cache_control", "defer_loading", "eager_input_streaming", "allowed_callers"}
    parameters: JsonObject = Field(alias="input_schema")


class Choice(Fields):
    type: Literal["auto", "any", "none"] = "auto"
    disable_parallel_tool_use: bool = False


class NamedTool(Fields):
    IGNORED = {"disable_parallel_tool_use"}
    type: Literal["tool"]
    name: str


class Thinking(Fields):
    IGNORED = {"budget_tokens", "display"}
    type: str = "disabled"


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: SchemaFormat | None = None


class Metadata(Fields):
    user_id: str | None = None


class MessagesBody(ConversationBody):
    IGNORED = {
        *(ConversationBody.IGNORED - {"metadata"}),
        *("context_management", "inference_geo", "diagnostics", "speed", "billing_policy", "resumption"),
        *("fallbacks", "fallback_credit_token", "server_timeout_minutes"),
    }
    REFUSED = {
        **ConversationBody.REFUSED,
        **dict.fromkeys(("thread", "compaction", "mcp_servers", "container", "output_format")),
    }
    messages: Items[Turn] = Field(min_length=1)
    system: Annotated[Items[TextBlock], text_as("text")] = []
    max_tokens: MostTokens = None
    stop: Stops = Field([], alias="stop_sequences")
    tools: Annotated[Items[Tool], BeforeValidator(_clients_own)] = []
    tool_choice: Choice | NamedTool = Field(Choice(), discriminator="type")
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    metadata: Metadata = Metadata()
    chat_template_kwargs: JsonObject = {}

    @property
    def scope_fields(self) -> list[str | None]:
        return [*super().scope_fields, self.metadata.user_id]

    def translated(self) -> Chat:
        system: list[Part] = [text for block in self.system if (text := _BILLING_LINE.sub("", block.text))]
        messages = [Message("system", system)] if system else []
        for index, turn in enumerate(self.messages):
            messages += turn.translated(f"messages.{index}")
        # As at Anthropic, a model reasons only if asked to, and goes on with a last message that is its own.
        reasons, last = self.thinking.type != "disabled", messages[-1]
        continues = last.role == "assistant" and any(last.parts) and not last.calls
        arguments = thinking_switches(on=reasons) | {"continue_final_message": continues}
        return Chat(
            messages,
            self.tools,
            self._tool_choice(),
            schema=self.output_config.format.definition if self.output_config.format else None,
            is_schema_strict=True,
            effort=self.output_config.effort if reasons else None,
            template_arguments=arguments | self.chat_template_kwargs,
            most_tokens=self.max_tokens,
        )

    def _tool_choice(self) -> ToolChoice:
        if isinstance(choice := self.tool_choice, NamedTool):
            return ToolChoice("required", [choice.name], parallel=False)
        mode = "required" if choice.type == "any" else choice.type
        return ToolChoice(mode, parallel=not choice.disable_parallel_tool_use)
