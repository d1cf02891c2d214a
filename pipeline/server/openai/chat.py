"""/v1/chat/completions: writes a chat's answers."""

from collections.abc import Iterator, Sequence

from pipeline.server.bodies import JsonObject
from pipeline.server.generation.chat import prepare_chat
from pipeline.server.generation.model import LanguageModel
from pipeline.server.generation.replies import ReplyReader
from pipeline.server.openai.chat_body import ChatBody
from pipeline.server.openai.choices import LEAST_LOGPROB, Choices, Names, spelling
from pipeline.server.records import new_id
from stages.lib.runtime.completion import Completion, Update
from stages.lib.runtime.program import Program
from stages.lib.runtime.replies.pieces import Arguments, CallStart, Reasoning

NAMES = Names("chatcmpl-", "chat.completion", "chat.completion.chunk")


def answer_chat(body: ChatBody, model: LanguageModel) -> Choices:
    """Answer a conversation, whole or as a stream, in OpenAI's form."""
    work = prepare_chat(body, model)
    return Choices(body, model, work, NAMES, [ChatChoice(model.program, reader) for reader in work.readers])


class ChatChoice:
    """Writes one of the assistant's messages."""

    def __init__(self, program: Program, reader: ReplyReader) -> None:
        self._program, self._reader = program, reader
        self._opening: JsonObject = {"role": "assistant", "content": ""}
        self._calls = 0

    def chunks(self, update: Update, completion: Completion) -> Iterator[JsonObject]:
        deltas = self._deltas(update)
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
        deltas = [delta for update in updates for delta in self._deltas(update)]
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

    def _deltas(self, update: Update) -> list[JsonObject]:
        deltas: list[JsonObject] = []
        for piece in self._reader.read(update):
            match piece:
                case str():
                    deltas.append({"content": piece})
                case Reasoning():
                    deltas.append({"reasoning_content": piece.text})
                case CallStart():
                    call = {"index": self._calls, "id": new_id("call_"), "type": "function"}
                    deltas.append(
                        {"tool_calls": [call | {"function": {"name": piece.name, "arguments": ""}}]}
                    )
                    self._calls += 1
                case Arguments() if deltas and "tool_calls" in deltas[-1]:  # They join the call's start.
                    deltas[-1]["tool_calls"][0]["function"]["arguments"] += piece.text
                case Arguments():
                    more = {"index": self._calls - 1, "function": {"arguments": piece.text}}
                    deltas.append({"tool_calls": [more]})
        return deltas

    def _finish(self, update: Update) -> str | None:
        return (
            "tool_calls"
            if self._reader.has_called and update.finish_reason == "stop"
            else update.finish_reason
        )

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
