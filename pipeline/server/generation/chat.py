"""Each API translates its request for an assistant's turn to a chat, which is checked and tokenized here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated

from pydantic import Field

from pipeline.server.bodies import Fields, JsonObject
from pipeline.server.errors import ApiError, unsupported
from pipeline.server.generation.answers import Work
from pipeline.server.generation.bodies import GenerationBody
from pipeline.server.generation.messages import Image, Message, VideoClip, count_parts, template_messages
from pipeline.server.generation.model import LanguageModel
from pipeline.server.generation.replies import ReplyReader
from stages.lib.runtime.replies.expected import ExpectedReply
from stages.lib.runtime.replies.grammars import reply_constraints
from stages.lib.runtime.replies.options import Function, ReplyOptions
from stages.lib.runtime.text.conversation import Conversation

MAX_TOOLS = 128
FunctionName = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]


class FunctionFields(Fields):
    """A function that the model may call. The template is shown only the fields that were given."""

    name: FunctionName
    description: str = ""
    parameters: JsonObject = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


@dataclass(frozen=True)
class ToolChoice:
    mode: str = "auto"
    """It is "none", "auto" or "required"."""
    names: Sequence[str] | None = None
    """The functions that may be called, if not all may."""
    parallel: bool = True


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    functions: Sequence[FunctionFields] = ()
    tool_choice: ToolChoice = ToolChoice()
    schema: JsonObject | None = None
    """The JSON schema that the answer follows."""
    is_schema_strict: bool = False
    effort: str | None = None
    """How much the model is to reason: "none", or a level such as "low"."""
    template_arguments: JsonObject = field(default_factory=dict)
    most_tokens: int | None = None
    logprobs: int | None = None
    param: str = "messages"
    """The field that holds the messages, for an error."""

    @property
    def shown(self) -> Sequence[FunctionFields]:
        """The functions that the model is told of."""
        return () if self.tool_choice.mode == "none" else self.functions


class ConversationBody(GenerationBody):
    """A request that can be translated to a chat."""

    @cached_property
    def chat(self) -> Chat:
        return self.translated()

    @property
    def is_heavy(self) -> bool:
        return count_parts(self.chat.messages, Image, VideoClip) > 0

    def translated(self) -> Chat:
        raise NotImplementedError


def thinking_switches(*, on: bool) -> JsonObject:
    """Return the arguments that turn reasoning on or off. A template gets only those that it knows."""
    return {"enable_thinking": on, "thinking": on}


def prepare_chat(body: ConversationBody, model: LanguageModel) -> Work:
    program, chat = model.program, body.chat
    if chat.most_tokens == 0:
        raise ApiError("The limit on the answer's tokens is 0. Give 1 or more.")
    options = _reply_options(chat)
    conversation, text = _rendered(chat, model)
    reply = ExpectedReply(program.codec, conversation, text, options)
    if chat.effort == "none" and reply.has_begun_reasoning:
        raise unsupported("reasoning_effort", "This model always reasons. Leave out the effort `none`.")
    constraints = reply_constraints(reply, model.grammars, body.n) if options.needs_grammar else None
    prompts = [program.encode(conversation)]
    model.check_room(len(prompts[0]), chat.param)
    continues = conversation.template_arguments.get("continue_final_message")
    continued = [*map(int, prompts[0].token_ids)] if continues else []
    return Work(
        prompts,
        model.decoding(body, prompts, chat.most_tokens, chat.logprobs),
        [reply.stream(after=continued) for _ in range(body.n)],
        constraints,
        [ReplyReader(reply, is_streamed=body.stream) for _ in range(body.n)],
        has_tools=bool(chat.shown),
    )


def chat_token_ids(body: ConversationBody, model: LanguageModel) -> list[int]:
    """Return the prompt that the chat would give the model. It need not fit the context."""
    return model.program.tokenize(_rendered(body.chat, model)[0])


def _rendered(chat: Chat, model: LanguageModel) -> tuple[Conversation, str]:
    """Return the conversation and its text, which is short enough to be tokenized."""
    codec, arguments = model.program.codec, chat.template_arguments
    model.check_room(len(chat.messages), chat.param)  # Each takes a token at least.
    if len(chat.functions) > MAX_TOOLS:
        raise ApiError(f"A request may have {MAX_TOOLS} tools. Give fewer.", param="tools")
    # A template repeats these in every turn, so a long one would make a prompt of any size.
    if markers := sorted(arguments.keys() & codec.facts.special_tokens.keys()):
        message = f"`{markers[0]}` is the tokenizer's. Leave it out of `chat_template_kwargs`."
        raise unsupported("chat_template_kwargs", message)
    if chat.effort is not None:
        arguments = (
            {"reasoning_effort": chat.effort} | thinking_switches(on=chat.effort != "none") | arguments
        )
    declared = FunctionFields.model_fields.keys()
    tools = [
        {"type": "function", "function": function.model_dump(include={*declared}, exclude_unset=True)}
        for function in chat.shown
    ]
    conversation = Conversation(template_messages(chat.messages, model.limits, chat.param), tools, arguments)
    if codec.template_source(conversation) is None:
        raise ApiError("This model has no chat template. Use /v1/completions.", param=chat.param)
    model.check_length(text := codec.render(conversation), chat.param)
    return conversation, text


def _reply_options(chat: Chat) -> ReplyOptions:
    choice, names = chat.tool_choice, {function.name for function in chat.functions}
    if (choice.mode == "required" and not names) or not names.issuperset(choice.names or ()):
        raise ApiError("`tool_choice` asks for a function that `tools` lacks.", param="tool_choice")
    return ReplyOptions(
        functions=[Function(each.name, each.parameters, strict=each.strict) for each in chat.shown],
        allowed=choice.names,
        required=choice.mode == "required",
        parallel=choice.parallel,
        schema=chat.schema,
        strict_schema=chat.is_schema_strict,
    )
