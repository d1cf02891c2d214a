"""Moves what a chat template would leave out into messages that it reads.

Templates pass over roles, tools and documents that they do not know, and say nothing. We find out by trial
renderings, since whether a message is read can depend on its place and on its neighbours.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from stages.errors import InputError, UnsupportedError
from stages.lib.runtime.text.conversation import Message, is_media, parts

Render = Callable[[Sequence[Message], Mapping[str, Any]], str]
"""Runs a template on messages and its other variables, or raises `InputError`."""
_MARK = "MARKEDxPART"
_INSTRUCTING_ROLES = ("system", "developer")


def merge_unread(
    messages: Sequence[Message],
    arguments: Mapping[str, Any],
    render: Render,
    spell_calls: Callable[[Any], str],
) -> tuple[Sequence[Message], list[str]]:
    """Return messages that all reach the model, and a phrase for each kind of thing that had to be moved."""
    moved = []
    if (merged := _with_one_system_prompt(messages)) and _only_takes(render, merged, messages, arguments):
        messages = merged
        moved.append("a later system message, or the developer's")
    if any(each.get("tool_calls") for each in messages):
        without = [{name: x for name, x in each.items() if name != "tool_calls"} for each in messages]
        if _renders_alike(render, (messages, arguments), (without, arguments)):
            messages = [_with_calls_as_text(each, spell_calls) for each in messages]
            moved.append("the tool calls")
    for name in ("documents", "tools"):
        if arguments.get(name) and _renders_alike(
            render, (messages, arguments), (messages, {**arguments, name: None})
        ):
            messages = _with_preface(messages, f"{name.capitalize()}:\n{_json(arguments[name])}")
            moved.append(f"the {name}")
    while unread := _unread(messages, arguments, render):
        roles = sorted({messages[index]["role"] for index in unread})
        if lost := [role for role in roles if role in ("user", "assistant")]:
            raise UnsupportedError(
                f"The checkpoint's chat template leaves out a message with the role {lost[0]!r}, or a part "
                "of it. Send fewer messages, each as one text, or give a plain text with --no-chat."
            )
        if 0 in unread and messages[0]["role"] == "developer":
            messages, roles = [{**messages[0], "role": "system"}, *messages[1:]], ["developer"]
        else:
            messages = _given_to_the_user(messages, unread)
        moved += [f"a message with the role {role!r}" for role in roles]
    return messages, moved


def with_content(message: Message, change: Callable[[str], str]) -> Message:
    """Return the message with each text of its content changed."""
    if isinstance(content := message["content"], str):
        return {**message, "content": change(content)}
    return {
        **message,
        "content": [part if is_media(part) else _text(change(part["text"])) for part in content],
    }


def _renders_alike(render: Render, *trials: tuple[Sequence[Message], Mapping[str, Any]]) -> bool:
    with suppress(InputError):
        return len({render(*trial) for trial in trials}) == 1
    return False


def _only_takes(
    render: Render, taken: Sequence[Message], refused: Sequence[Message], arguments: Mapping[str, Any]
) -> bool:
    return not _renders_alike(render, (refused, arguments)) and _renders_alike(render, (taken, arguments))


def _with_one_system_prompt(messages: Sequence[Message]) -> list[Message] | None:
    """Join the opening instructions, and give the user the later ones. Return None if that changes nothing.

    A later one stays in its place, so the conversation before it keeps its tokens and is not computed again.
    """
    places = [at for at, each in enumerate(messages) if each["role"] in _INSTRUCTING_ROLES]
    if not any(at or messages[at]["role"] == "developer" for at in places):
        return None
    opening = sum(at == count for count, at in enumerate(places))
    own = [part for each in messages[:opening] for part in (_text("\n\n"), *parts(each))][1:]
    rest = _given_to_the_user(messages[opening:], {at - opening for at in places[opening:]})
    return [_simplified({"role": "system", "content": own}), *rest] if opening else rest


def _unread(messages: Sequence[Message], arguments: Mapping[str, Any], render: Render) -> set[int]:
    """Return the places of the messages that have a text which the template does not write."""
    owners: list[int] = []

    def marked(index: int, text: str) -> str:
        # Many templates leave out what a model said beside a call, as they did in its training.
        if not text.strip() or (messages[index]["role"] == "assistant" and messages[index].get("tool_calls")):
            return text
        owners.append(index)
        return f"{text}{_MARK}{len(owners) - 1}x"

    text = render([with_content(each, partial(marked, at)) for at, each in enumerate(messages)], arguments)
    found = set(re.findall(f"{_MARK}([0-9]+)x", text))
    return {index for number, index in enumerate(owners) if str(number) not in found}


def _given_to_the_user(messages: Sequence[Message], unread: Collection[int]) -> list[Message]:
    """Make these messages the user's, and join them to the user's adjacent ones, so that roles alternate."""
    merged: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        if index in unread:
            label = [] if message["role"] in _INSTRUCTING_ROLES else [_text(f"{message['role']}: ")]
            message = {"role": "user", "content": [*label, *parts(message)]}
        joins = index in unread or index - 1 in unread
        if joins and merged and merged[-1]["role"] == message["role"] == "user":
            merged[-1]["content"] += [_text("\n\n"), *parts(message)]
        else:
            merged.append({**message, "content": [*parts(message)]})
    return [*map(_simplified, merged)]


def _with_preface(messages: Sequence[Message], text: str) -> list[Message]:
    """Add the text to the system prompt, or else put it before the first message of the user."""
    first, *rest = messages
    if first["role"] in _INSTRUCTING_ROLES:
        return [_simplified({**first, "content": [*parts(first), _text(f"\n\n{text}")]}), *rest]
    return _given_to_the_user([{"role": "system", "content": text}, *messages], {0})


def _with_calls_as_text(message: Message, spell: Callable[[Any], str]) -> Message:
    if not (calls := message.get("tool_calls")):
        return message
    text = ("\n" if message["content"] else "") + spell(calls)
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return _simplified(rest | {"content": [*parts(message), _text(text)]})


def _simplified(message: Message) -> Message:
    """Join a message's parts if all are text, since a template may trim each part or read only the first."""
    if any(map(is_media, own := parts(message))):
        return message
    return {**message, "content": "".join(part["text"] for part in own)}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
