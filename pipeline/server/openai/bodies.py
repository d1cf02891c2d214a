"""Declares the bodies of OpenAI's requests for chat and for completions."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from pipeline.server.bodies import Fields, GenerationBody, Items, JsonObject
from pipeline.server.replies.tool_calls import Function

MAX_TOP_LOGPROBS = 20


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_prompts(prompt: Any) -> Any:
    is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return prompt if is_batch else [prompt]


def _as_tagged(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


class TextPart(Fields):
    IGNORED = {"prompt_cache_breakpoint", "cache_control"}
    type: Literal["text"]
    text: str


class ImageUrl(Fields):
    url: str
    detail: Literal["auto", "high"] = "auto"


class ImagePart(Fields):
    IGNORED = TextPart.IGNORED
    type: Literal["image_url"]
    image_url: ImageUrl


class FunctionCall(Fields):
    IGNORED = {"parsed_arguments"}
    name: str
    arguments: str


class PastToolCall(Fields):
    IGNORED = {"index"}
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Fields):
    IGNORED = {"annotations", "parsed"}  # Clients send an answer back with all that it came with.
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Items[Annotated[TextPart | ImagePart, Field(discriminator="type")]], BeforeValidator(_as_parts)
    ] = []
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[PastToolCall] = []
    tool_call_id: str | None = None


class Tool(Fields):
    type: Literal["function"]
    function: Function


class ToolMode(Fields):
    type: Literal["none", "auto", "required"]


class ToolSubset(Fields):
    mode: Literal["auto", "required"]
    tools: Items[Tool] = Field(min_length=1)


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class JsonSchema(Fields):
    IGNORED = {"name", "description", "strict"}  # Every schema is enforced.
    definition: JsonObject = Field({}, alias="schema")


class PlainFormat(Fields):
    type: Literal["text", "json_object"]


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: JsonSchema


class ChatBody(GenerationBody):
    messages: Items[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: Items[Tool] = Field([], max_length=128)
    tool_choice: Annotated[
        ToolMode | Tool | AllowedTools, Field(discriminator="type"), BeforeValidator(_as_tagged)
    ] = ToolMode(type="auto")
    parallel_tool_calls: bool = True
    response_format: PlainFormat | SchemaFormat = Field(PlainFormat(type="text"), discriminator="type")
    reasoning_effort: str | None = None
    modalities: Items[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
    chat_template_kwargs: JsonObject = {}

    @property
    def images(self) -> int:
        return sum(isinstance(part, ImagePart) for message in self.messages for part in message.content)

    @property
    def has_plain_answers(self) -> bool:
        return not (self.logprobs or self.tools)

    @property
    def answer_schema(self) -> JsonObject | None:
        """The JSON schema that the answer must follow, if there is one."""
        if isinstance(self.response_format, SchemaFormat):
            return self.response_format.json_schema.definition
        return {"type": "object"} if self.response_format.type == "json_object" else None


class CompletionBody(GenerationBody):
    MAX_TOKEN_IDS = 1_000_000
    prompt: Annotated[Items[str | Items[int]], BeforeValidator(_as_prompts)]
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @property
    def answers(self) -> int:
        return self.n * len(self.prompt)

    @property
    def has_plain_answers(self) -> bool:
        return self.logprobs is None
