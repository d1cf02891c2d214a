"""Declares a request of /v1/chat/completions, and translates it to a chat."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from pipeline.server.bodies import Fields, Items, JsonObject, as_tagged, text_as
from pipeline.server.errors import ApiError
from pipeline.server.generation.bodies import MostTokens
from pipeline.server.generation.chat import Chat, ConversationBody, FunctionFields, ToolChoice
from pipeline.server.generation.messages import Image, Message, Part, PastCall, VideoClip
from pipeline.server.openai.choices import MAX_TOP_LOGPROBS, ChoicesBody

_FOR_THE_TEMPLATE = {"add_generation_prompt", "continue_final_message", "documents", "verbosity"}


class ContentPart(Fields):
    IGNORED = {"id", "prompt_cache_breakpoint", "cache_control"}


class TextPart(ContentPart):
    type: Literal["text"]
    text: str


class RefusalPart(ContentPart):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImageUrl(Fields):
    url: str
    detail: str = "auto"


class ImagePart(ContentPart):
    type: Literal["image_url"]
    image_url: ImageUrl


class VideoUrl(Fields):
    url: str


class VideoPart(ContentPart):
    type: Literal["video_url"]
    video_url: VideoUrl


AnyPart = TextPart | RefusalPart | ImagePart | VideoPart


def _part(part: AnyPart, param: str) -> Part:
    if isinstance(part, ImagePart):
        return Image(part.image_url.url, param, part.image_url.detail == "low")
    return VideoClip(part.video_url.url, param) if isinstance(part, VideoPart) else part.text


class FunctionCall(Fields):
    IGNORED = {"parsed_arguments"}
    name: str
    arguments: str


class PastToolCall(Fields):
    IGNORED = {"index"}
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Fields):
    IGNORED = {"annotations", "parsed", "cache_control"}  # Clients send an answer back as it came.
    REFUSED = dict.fromkeys(("audio", "function_call"))
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[Annotated[AnyPart, Field(discriminator="type")]], text_as("text")] = []
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[PastToolCall] = []
    tool_call_id: str | None = None

    def translated(self, param: str) -> Message:
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ApiError(f"{param} has no content.", param=f"{param}.content")
        parts = [_part(part, f"{param}.content.{index}") for index, part in enumerate(self.content)]
        return Message(
            self.role,
            [*parts, self.refusal] if self.refusal else parts,
            [self.reasoning_content or self.reasoning or ""],
            [PastCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls],
            self.name,
            self.tool_call_id,
        )


class Tool(Fields):
    IGNORED = {"cache_control"}
    type: Literal["function"]
    function: FunctionFields


class ToolMode(Fields):
    type: Literal["none", "auto", "required"]


class ToolSubset(Fields):
    mode: Literal["auto", "required"]
    tools: Items[Tool] = Field(min_length=1)


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class JsonSchema(Fields):
    IGNORED = {"name", "description"}
    definition: JsonObject = Field({}, alias="schema")
    strict: bool = False


class PlainFormat(Fields):
    type: Literal["text", "json_object"] = "text"

    @property
    def json_schema(self) -> JsonSchema | None:
        return JsonSchema(schema={"type": "object"}, strict=True) if self.type == "json_object" else None


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: JsonSchema


class ChatBody(ChoicesBody, ConversationBody):
    REFUSED = {
        **ChoicesBody.REFUSED,
        **dict.fromkeys(("audio", "function_call", "functions", "web_search_options")),
        "echo": False,
    }
    messages: Items[ChatMessage] = Field(min_length=1)
    max_completion_tokens: MostTokens = None
    max_tokens: MostTokens = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: Items[Tool] = []
    tool_choice: Annotated[
        ToolMode | Tool | AllowedTools, Field(discriminator="type"), BeforeValidator(as_tagged)
    ] = ToolMode(type="auto")
    parallel_tool_calls: bool = True
    response_format: PlainFormat | SchemaFormat = Field(PlainFormat(), discriminator="type")
    reasoning_effort: str | None = None
    modalities: Items[Literal["text"]] = []
    verbosity: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: Items[JsonObject] | None = None
    chat_template_kwargs: JsonObject = {}

    def translated(self) -> Chat:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
        schema = self.response_format.json_schema
        arguments = self.model_dump(include=_FOR_THE_TEMPLATE, exclude_none=True)
        return Chat(
            [message.translated(f"messages.{index}") for index, message in enumerate(self.messages)],
            [tool.function for tool in self.tools],
            self._tool_choice(),
            schema=schema.definition if schema else None,
            is_schema_strict=bool(schema and schema.strict),
            effort=self.reasoning_effort,
            template_arguments=arguments | self.chat_template_kwargs,
            most_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def _tool_choice(self) -> ToolChoice:
        match self.tool_choice:
            case Tool(function=function):
                return ToolChoice("required", [function.name], parallel=False)
            case AllowedTools(allowed_tools=subset):
                names = [tool.function.name for tool in subset.tools]
                return ToolChoice(subset.mode, names, self.parallel_tool_calls)
            case ToolMode(type=mode):
                return ToolChoice(mode, None, self.parallel_tool_calls)
