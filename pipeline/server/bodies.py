"""Declares the bodies of OpenAI's requests. A field that is not declared here is refused."""

import hashlib
from codecs import BOM_UTF8
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json, to_json

from pipeline.server.errors import ApiError, unsupported
from pipeline.server.json_limits import check_json

MAX_TOP_LOGPROBS = 20
JsonObject = dict[str, Any]
T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
"""A list whose check ends at the first wrong item. An error takes a thousand times an item's memory."""


class Fields(BaseModel):
    """A JSON object of a request. A null counts as an absent field."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    IGNORED: ClassVar[set[str]] = set()
    """These fields cannot change the answer."""

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value for name, value in fields.items() if value is not None and name not in cls.IGNORED
        }


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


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


class Function(Fields):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str = ""
    parameters: JsonObject = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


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


class StreamOptions(Fields):
    IGNORED = {"include_obfuscation", "continuous_usage_stats"}
    include_usage: bool = False


class Body(Fields):
    """The fields that both endpoints take."""

    IGNORED = {
        *("metadata", "store", "service_tier", "prediction"),
        *("prompt_cache_options", "prompt_cache_retention"),
    }
    MAX_TOKEN_IDS: ClassVar[int] = 0
    model: str | None = None
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    n: int = Field(1, ge=1, lt=2**63)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[
        Items[Annotated[str, Field(min_length=1, max_length=1000)]], BeforeValidator(_as_list)
    ] = Field([], max_length=32)
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(strict=False, ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    # OpenAI lacks the rest, which are spelt as vLLM and llama.cpp spell them.
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    ignore_eos: bool = False
    cache_salt: str | None = None

    @property
    def answers(self) -> int:
        """How many answers the request asks for in all."""
        return self.n

    @property
    def images(self) -> int:
        return 0

    @property
    def has_plain_answers(self) -> bool:
        """Whether answers are only text, with no log-probabilities to spell and no tool calls to parse."""
        raise NotImplementedError

    def prefix_scope(self, api_key: str | None) -> str:
        """Return a name that is equal for the requests which may reuse each other's prefixes."""
        parts = [api_key, self.cache_salt, self.prompt_cache_key, self.user, self.safety_identifier]
        return hashlib.sha256(to_json(parts)).hexdigest()

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        """Return the fields of a request, or raise an `ApiError` for the first that is wrong."""
        check_json([body], "The body", cls.MAX_TOKEN_IDS)
        try:
            fields = from_json(body.removeprefix(BOM_UTF8), allow_inf_nan=False, cache_strings="keys")
        except ValueError as error:
            raise ApiError(f"The body is not JSON: {error}.") from None
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            fault = error.errors(include_url=False, include_context=False, include_input=False)[0]
        param = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            raise unsupported(param, f"This server does not support `{param}`. Leave it out.")
        if fault["type"] == "model_type":
            raise ApiError(f"{param or 'The body'} must be a JSON object.", param=param or None)
        raise ApiError(f"{param}: {fault['msg']}.", param=param)


class ChatBody(Body):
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


class CompletionBody(Body):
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
