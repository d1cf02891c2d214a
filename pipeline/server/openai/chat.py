"""/v1/chat/completions: prepares a request, and writes its answers."""

import json
import secrets
from collections.abc import Iterator, Sequence

from pipeline.server.bodies import JsonObject
from pipeline.server.errors import ApiError, unsupported
from pipeline.server.openai.bodies import AllowedTools, ChatBody, Tool, ToolMode
from pipeline.server.openai.messages import template_messages
from pipeline.server.replies.formats import tool_format
from pipeline.server.replies.grammars import ToolUse, reply_grammar
from pipeline.server.replies.parser import THINK_END, Piece, Reasoning, ReplyParser, Thinking
from pipeline.server.replies.schemas import check_grammar
from pipeline.server.served import LEAST_LOGPROB, ServedModel, Work, spelling
from stages.lib.runtime.completion import Completion, Update
from stages.lib.runtime.program import Program
from stages.lib.runtime.text.conversation import Conversation


def prepare_chat(body: ChatBody, model: ServedModel) -> Work:
    program = model.program
    if body.top_logprobs and not body.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
    model.room_after(len(body.messages), 1, "messages")  # Each takes a token at least.
    # A template repeats these in every turn, so a long one would make a prompt of any size.
    if markers := sorted(body.chat_template_kwargs.keys() & program.codec.facts.special_tokens.keys()):
        message = f"`{markers[0]}` is the tokenizer's. Leave it out of `chat_template_kwargs`."
        raise unsupported("chat_template_kwargs", message)
    shown = (
        []
        if body.tool_choice.type == "none"
        else [tool.model_dump(exclude_unset=True) for tool in body.tools]
    )
    conversation = Conversation(
        template_messages(body, model.limits), shown or None, _template_arguments(body)
    )
    if (template := program.codec.template_source(conversation)) is None:
        raise ApiError("This model has no chat template. Use /v1/completions.", param="messages")
    _check_effort(body.reasoning_effort, template)
    tools = tool_use(body, template)
    text = program.codec.render(conversation)
    model.check_length(text, "messages")
    thinking = Thinking.after(text, template)
    grammar = reply_grammar(body.answer_schema, tools, thinking, model.special_token)
    if grammar:
        check_grammar(len(grammar) * body.n)
    constraints = model.grammars.constraints(grammar, body.n) if grammar else None

    prompt = program.encode(conversation)
    wanted = body.max_completion_tokens or body.max_tokens
    room = model.room_after(len(prompt), wanted or 1, "messages")
    decoding = model.decoding(body, wanted or room, body.top_logprobs if body.logprobs else None)
    choices = [
        ChatChoice(program, ReplyParser(thinking, tools.parse if tools else None)) for _ in range(body.n)
    ]
    return Work([prompt], decoding, choices, constraints)


def _template_arguments(body: ChatBody) -> JsonObject:
    if body.reasoning_effort is None:
        return body.chat_template_kwargs
    effort = {"reasoning_effort": body.reasoning_effort, "enable_thinking": body.reasoning_effort != "none"}
    return effort | body.chat_template_kwargs


def _check_effort(effort: str | None, template: str) -> None:
    if effort is None or "reasoning_effort" in template:
        return
    if effort != "none" or (THINK_END in template and "enable_thinking" not in template):
        raise unsupported(
            "reasoning_effort", "This model's chat template lacks that `reasoning_effort`. Leave it out."
        )


def tool_use(body: ChatBody, template: str) -> ToolUse | None:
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
    return ToolUse(format, allowed, mode == "required", parallel, constrained)


class ChatChoice:
    """Writes one of the assistant's messages."""

    def __init__(self, program: Program, parser: ReplyParser) -> None:
        self._program, self._parser = program, parser
        self._opening: JsonObject = {"role": "assistant", "content": ""}
        self._calls = self.reasoning_tokens = 0

    def chunks(self, update: Update, completion: Completion) -> Iterator[JsonObject]:
        deltas = [self._delta(piece) for piece in self._pieces(update)]
        logprobs = self._logprobs([update])
        if not deltas and (logprobs or self._opening):
            deltas.append({})
        for delta in deltas:
            yield {
                "index": update.index,
                "delta": self._opening | delta,
                "logprobs": logprobs,
                "finish_reason": None,
            }
            self._opening, logprobs = {}, None
        if update.finish_reason:
            yield {
                "index": update.index,
                "delta": {},
                "logprobs": None,
                "finish_reason": self._finish(update),
            }

    def whole(self, updates: Sequence[Update], completion: Completion) -> JsonObject:
        deltas = [self._delta(piece) for update in updates for piece in self._pieces(update)]
        content, reasoning = (
            "".join(d.get(key, "") for d in deltas) for key in ("content", "reasoning_content")
        )
        message: JsonObject = {"role": "assistant", "content": content, "refusal": None}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls := [call for delta in deltas for call in delta.get("tool_calls", ())]:
            for call in calls:
                del call["index"]
            message |= {"content": content or None, "tool_calls": calls}
        last = updates[-1]
        logprobs = self._logprobs(updates)
        return {
            "index": last.index,
            "message": message,
            "logprobs": logprobs,
            "finish_reason": self._finish(last),
        }

    def _pieces(self, update: Update) -> list[Piece]:
        was_reasoning = self._parser.is_reasoning
        pieces = list(self._parser.push(update.text))
        self.reasoning_tokens += was_reasoning or self._parser.is_reasoning
        return [*pieces, *self._parser.finish()] if update.finish_reason else pieces

    def _delta(self, piece: Piece) -> JsonObject:
        if isinstance(piece, str):
            return {"content": piece}
        if isinstance(piece, Reasoning):
            return {"reasoning_content": piece.text}
        function = {"name": piece.name, "arguments": json.dumps(piece.arguments, ensure_ascii=False)}
        call = {
            "index": self._calls,
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": function,
        }
        self._calls += 1
        return {"tool_calls": [call]}

    def _finish(self, update: Update) -> str | None:
        return "tool_calls" if self._calls and update.finish_reason == "stop" else update.finish_reason

    def _logprobs(self, updates: Sequence[Update]) -> JsonObject | None:
        """Return the entries of the updates' tokens. The stop token is no part of a message, and has none."""
        if updates[0].logprobs is None:
            return None
        last = updates[-1]
        stopped = last.finish_reason == "stop" and last.token_id in self._program.stop_token_ids
        content = [
            self._entry(each.token_id, each.logprob)
            | {"top_logprobs": [self._entry(*top) for top in each.top]}
            for update in (updates[:-1] if stopped else updates)
            if (each := update.logprobs)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token_id: int, logprob: float) -> JsonObject:
        token = self._program.codec.token_bytes(token_id)
        return {"token": spelling(token), "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(token)}
