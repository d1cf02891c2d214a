"""Puts a conversation's earlier calls into the form that the model's chat template takes."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from stages.lib.runtime.replies.formats import CallFormat, Json
from stages.lib.runtime.replies.json_reader import escaped
from stages.lib.runtime.replies.schemas import member
from stages.lib.runtime.text.conversation import REASONING_FIELDS, Message


def fitted(messages: Sequence[Message], format: CallFormat) -> Sequence[Message]:
    """Return the messages with ids and turns that the format allows."""
    if format.id_length:
        messages = [_with_short_ids(message, format.id_length) for message in messages]
    return [*_one_call_a_turn(messages)] if format.separator is None else messages


def spelt_calls(calls: Any, format: CallFormat, mark: Callable[[str], str]) -> str:
    """Return calls as text, for a template that leaves them out. `mark` makes control tokens of markers."""
    functions = (
        [member(call, "function") or member(call) for call in calls] if isinstance(calls, list) else []
    )
    is_known = format.signs and format.arguments == Json()
    if not (is_known and functions and all(isinstance(each.get("name"), str) for each in functions)):
        return _json(calls)
    before, _, after = mark(format.head).partition("NAME")
    texts = (
        before + escaped(each["name"]) + after + _json(each.get("arguments", {})) + mark(format.tail)
        for each in functions
    )
    return mark(format.opening) + mark(format.separator or "").join(texts) + mark(format.closing)


def _with_short_ids(message: Message, length: int) -> Message:
    def shortened(holder: Any, key: str) -> Any:
        if not isinstance(holder, dict):
            return holder
        given = str(holder.get(key, ""))
        fits = len(given) == length and given.isalnum()
        return holder | {key: given if fits else hashlib.sha256(given.encode()).hexdigest()[:length]}

    if calls := _calls(message):
        return {**message, "tool_calls": [shortened(call, "id") for call in calls]}
    return shortened(message, "tool_call_id") if message["role"] == "tool" else message


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Give each call a message of its own, with its result after it."""
    waiting: list[Any] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            places = {str(member(call).get("id")): at for at, call in enumerate(waiting, 1)}
            for result in sorted(group, key=lambda each: places.get(str(each.get("tool_call_id")), 0)):
                yield result
                yield from map(_calling, waiting[:1])
                del waiting[:1]
            continue
        for message in group:
            yield from map(_calling, waiting)
            calls = _calls(message)
            waiting = calls[1:]
            yield {**_with_one_text(message), "tool_calls": calls[:1]} if calls else message
    yield from map(_calling, waiting)


def _with_one_text(message: Message) -> Message:
    """gpt-oss's template refuses a call with both reasoning and content, and shows either as reasoning."""
    if not (isinstance(content := message["content"], str) and content and message.get("thinking")):
        return message
    return {
        **message,
        **dict.fromkeys(REASONING_FIELDS, f"{message['thinking']}\n\n{content}"),
        "content": "",
    }


def _calling(call: Any) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _calls(message: Message) -> list[Any]:
    return calls if isinstance(calls := message.get("tool_calls"), list) else []


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
