"""Declares the bodies of OpenAI's requests. A field that is not declared here is refused."""

from codecs import BOM_UTF8
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from pipeline.server.errors import ApiError, unsupported

MAX_TOP_LOGPROBS = 20
JsonObject = dict[str, Any]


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
        list[Annotated[TextPart | ImagePart, Field(discriminator="type")]], BeforeValidator(_as_parts)
    ] = []
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastToolCall] = []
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
    tools: list[Tool] = Field(min_length=1)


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
        *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    }
    model: str | None = None
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=1000)]], BeforeValidator(_as_list)] = (
        Field([], max_length=32)
    )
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

    @property
    def answers(self) -> int:
        """How many answers the request asks for in all."""
        return self.n

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Return the fields of a request, or raise an `ApiError` for the first that is wrong."""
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
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Annotated[
        ToolMode | Tool | AllowedTools, Field(discriminator="type"), BeforeValidator(_as_tagged)
    ] = ToolMode(type="auto")
    parallel_tool_calls: bool = True
    response_format: PlainFormat | SchemaFormat = Field(PlainFormat(type="text"), discriminator="type")
    reasoning_effort: str | None = None
    modalities: list[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
    chat_template_kwargs: JsonObject = {}

    @property
    def answer_schema(self) -> JsonObject | None:
        """The JSON schema that the answer must follow, if there is one."""
        if isinstance(self.response_format, SchemaFormat):
            return self.response_format.json_schema.definition
        return {"type": "object"} if self.response_format.type == "json_object" else None


class CompletionBody(Body):
    prompt: Annotated[list[str | list[int]], BeforeValidator(_as_prompts)]
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @property
    def answers(self) -> int:
        return self.n * len(self.prompt)
