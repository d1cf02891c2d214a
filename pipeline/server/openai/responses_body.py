"""Declares a request of /v1/responses, and translates it to a chat. The server keeps no conversation."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from pipeline.server.bodies import Fields, Items, JsonObject, as_tagged, text_as
from pipeline.server.errors import unsupported
from pipeline.server.generation.bodies import MostTokens
from pipeline.server.generation.chat import Chat, ConversationBody, FunctionFields, FunctionName, ToolChoice
from pipeline.server.generation.messages import Image, Message, Part, PastCall
from pipeline.server.openai.chat_body import ContentPart, JsonSchema, PlainFormat, RefusalPart, ToolMode


def qualified(namespace: str | None, name: str) -> str:
    """Return the name by which the model knows a function. Chat templates have no namespaces."""
    return f"{namespace}.{name}" if namespace else name


def _as_items(given: Any) -> Any:
    """A text is the user's message, and a message need not give its type."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list):
        return given
    return [
        {**item, "type": item.get("type") or "message"} if isinstance(item, dict) else item for item in given
    ]


def _functions_only(tools: Any) -> Any:
    """Agents offer tools that OpenAI itself would run, such as a web search. They are left out."""
    if not isinstance(tools, list):
        return tools
    return [t for t in tools if not isinstance(t, dict) or t.get("type") in (None, "function", "namespace")]


class TextPart(ContentPart):
    IGNORED = {*ContentPart.IGNORED, "annotations", "logprobs", "parsed"}
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class ImagePart(ContentPart):
    REFUSED = {"file_id": None}
    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"


Content = Annotated[
    Items[Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]], text_as("input_text")
]


def _parts(content: Content, param: str) -> list[Part]:
    return [
        Image(part.image_url, f"{param}.{index}", part.detail == "low")
        if isinstance(part, ImagePart)
        else part.text
        for index, part in enumerate(content)
    ]


class Item(Fields):
    IGNORED = {"id", "status", "phase", "encrypted_content", "parsed_arguments", "caller"}


class MessageItem(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Items[TextPart] = []
    summary: Items[TextPart] = []


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class OutputItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Content = []


class FunctionTool(FunctionFields):
    IGNORED = {"defer_loading"}
    type: Literal["function"]


class Namespace(Fields):
    IGNORED = {"description"}
    type: Literal["namespace"]
    name: FunctionName
    tools: Annotated[Items[FunctionTool], BeforeValidator(_functions_only)]


class NamedFunction(Fields):
    type: Literal["function"]
    name: str
    namespace: str | None = None


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[NamedFunction] = Field(min_length=1)


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class TextOptions(Fields):
    format: PlainFormat | SchemaFormat = Field(default=PlainFormat(), discriminator="type")
    verbosity: str | None = None


class ReasoningOptions(Fields):
    IGNORED = {"summary", "generate_summary"}
    effort: str | None = None


class ResponseBody(ConversationBody):
    IGNORED = {
        *ConversationBody.IGNORED,
        *("include", "truncation", "max_tool_calls", "stream_options", "context_management", "image"),
        *("access_programs", "background_options", "storage_routing"),
    }
    REFUSED = {**ConversationBody.REFUSED, "background": False, "top_logprobs": 0, "prompt": None}
    input: Annotated[
        Items[Annotated[MessageItem | ReasoningItem | CallItem | OutputItem, Field(discriminator="type")]],
        BeforeValidator(_as_items),
    ] = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: MostTokens = None
    tools: Annotated[
        Items[Annotated[FunctionTool | Namespace, Field(discriminator="type")]],
        BeforeValidator(_functions_only),
    ] = []
    tool_choice: Annotated[
        ToolMode | NamedFunction | AllowedTools, Field(discriminator="type"), BeforeValidator(as_tagged)
    ] = ToolMode(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: JsonObject = {}
    previous_response_id: Any = None
    conversation: Any = None

    def functions(self) -> Iterator[tuple[str | None, FunctionTool]]:
        """Yield each function, after its namespace."""
        for tool in self.tools:
            if isinstance(tool, Namespace):
                yield from ((tool.name, function) for function in tool.tools)
            else:
                yield None, tool

    def translated(self) -> Chat:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                message = (
                    f"This server keeps no responses, so it takes no `{name}`. Send every item in `input`."
                )
                raise unsupported(name, message)
        format = self.text.format
        schema = format if isinstance(format, SchemaFormat) else format.json_schema
        arguments = self.text.model_dump(include={"verbosity"}, exclude_none=True)
        return Chat(
            self._messages(),
            [
                f.model_copy(update={"name": qualified(namespace, f.name)})
                for namespace, f in self.functions()
            ],
            self._tool_choice(),
            schema=schema.definition if schema else None,
            is_schema_strict=bool(schema and schema.strict),
            effort=self.reasoning.effort,
            template_arguments=arguments | self.chat_template_kwargs,
            most_tokens=self.max_output_tokens,
            param="input",
        )

    def _messages(self) -> list[Message]:
        messages = [Message("system", [self.instructions])] if self.instructions else []

        def assistants() -> Message:
            """The items of one turn become one message."""
            if not messages or messages[-1].role != "assistant":
                messages.append(Message("assistant"))
            return messages[-1]

        for index, item in enumerate(self.input):
            match item:
                case MessageItem(role="assistant"):
                    assistants().parts += _parts(item.content, f"input.{index}.content")
                case MessageItem():
                    messages.append(Message(item.role, _parts(item.content, f"input.{index}.content")))
                case ReasoningItem() if thoughts := item.content or item.summary:
                    assistants().thoughts += [thought.text for thought in thoughts]
                case CallItem():
                    call = PastCall(item.call_id, qualified(item.namespace, item.name), item.arguments)
                    assistants().calls.append(call)
                case OutputItem():
                    parts = _parts(item.output, f"input.{index}.output")
                    messages.append(Message("tool", parts, call_id=item.call_id))
        return messages

    def _tool_choice(self) -> ToolChoice:
        match self.tool_choice:
            case NamedFunction(namespace=namespace, name=name):
                return ToolChoice("required", [qualified(namespace, name)], parallel=False)
            case AllowedTools(mode=mode, tools=tools):
                names = [qualified(tool.namespace, tool.name) for tool in tools]
                return ToolChoice(mode, names, self.parallel_tool_calls)
            case ToolMode(type=kind):
                return ToolChoice(kind, None, self.parallel_tool_calls)
