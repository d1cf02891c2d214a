"""Finds the text or the conversation in a record: in OpenAI's form, ShareGPT's, Alpaca's or TRL's."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from stages.errors import InputError, UnsupportedError
from stages.lib.runtime.text.conversation import ROLES, Conversation, usual_role

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
CONTENT_FIELDS = frozenset({*MESSAGE_FIELDS, "text", "prompt", "instruction", "role"})
"""A record that can be read without naming a field has one of these."""
_SYSTEM_FIELDS = ("system", "system_prompt")
_INPUT_FIELDS = ("input", "context")
_OUTPUT_FIELDS = ("output", "response", "completion", "answer")
_QUESTION_FIELDS = frozenset({"instruction", "history", "tools", *_SYSTEM_FIELDS, *_INPUT_FIELDS})
_TURN_FIELDS = frozenset({"role", "content", "from", "value", "name", "tool_calls", "tool_call_id"})
_MEDIA_FIELDS = ("image", "images", "video", "videos", "audio", "audios")
_CALL_ROLES = ("function_call", "tool_call")
_RESULT_ROLES = ("observation", "function", "function_response", "tool_response")
_LISTED_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)

Fields = dict[str, Any]


def content_of(record: Any, field: str | None, field_key: str | None) -> str | Conversation:
    """Return what the model is to read. `field` and `field_key` are those of `read_documents`."""
    fields = _fields(record)
    if not isinstance(record, dict):
        content = record
    elif field:
        content = record.get(field, fields.get(field_name(field)))
    else:
        content = _usual_content(fields)
    if content is None and isinstance(record, dict):
        raise InputError(_no_content(record, field, field_key))
    if isinstance(content, str) and content != fields.get("text") and _LISTED_TURNS.match(content):
        content = _parsed(content, "The messages")  # A table's cell holds a list as JSON text.
    if isinstance(content, list) and content:
        return _conversation(content, fields)
    if not isinstance(content, str):
        raise InputError(f"{_shown(content)} is neither a text nor a list of messages. Give one of them.")
    try:
        content.encode()
    except UnicodeEncodeError as error:
        raise InputError("It has half of a surrogate pair. Remove that escape.") from error
    return content


def texts_of(record: Any, names: Sequence[str], field_key: str | None) -> list[str]:
    """Return the text, or the list of texts, in the first of these fields that a record has."""
    fields = _fields(record)
    content = next((fields[name] for name in map(field_name, names) if name in fields), None)
    if content is None and isinstance(record, dict):
        present = ", ".join(f"{name!r:.40}" for name in fields) or "nothing"
        remedy = f"Add it, or name another with {field_key}" if field_key else "Add it"
        raise InputError(f"The record has no field {names[0]!r}, only {present}. {remedy}.")
    if content is None:
        raise InputError(f"{_shown(record)} is not a record with the field {names[0]!r}. Give such records.")
    texts = content if isinstance(content, list) else [content]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{_shown(content)} is not a text. Give one.")
    return texts


def field_name(spelt: str) -> str:
    """Return the name by which a field or a column is found, however it was capitalised."""
    return spelt.strip().lower()


def is_instruction(record: Any) -> bool:
    """Return whether the record is read in Alpaca's form."""
    fields = _fields(record)
    return "instruction" in fields and fields.keys().isdisjoint([*MESSAGE_FIELDS, "text"])


def is_turn(item: Any) -> bool:
    """Return whether an item of a list is a turn. A mail or a post also has `from`, but names a person."""
    fields = _fields(item)
    if not fields.keys().isdisjoint([*MESSAGE_FIELDS, "instruction"]):
        return False
    if "text" not in fields or "content" in fields or "value" in fields:
        return "role" in fields or "from" in fields
    return usual_role(str(fields.get("role", fields.get("from")))) in ROLES


def is_bare_turn(record: Any) -> bool:
    """Return whether the record is a turn, with no field that could tell conversations apart."""
    return is_turn(record) and _fields(record).keys() <= _TURN_FIELDS


def _fields(record: Any) -> Fields:
    items = record.items() if isinstance(record, dict) else ()
    return {field_name(name): value for name, value in items if value is not None}


def _first(fields: Fields, names: Iterable[str]) -> Any:
    """Return the first of these fields that is not empty, or else None."""
    return next((fields[name] for name in names if fields.get(name)), None)


def _usual_content(fields: Fields) -> Any:
    if present := [name for name in (*MESSAGE_FIELDS, "text") if name in fields]:
        return _first(fields, present) or fields[present[0]]
    match fields.get("prompt"), fields.get("completion"):
        case str(prompt), str(completion) if _LISTED_TURNS.match(prompt):
            return [*_listed(prompt, "The prompt"), *_listed(completion, "The completion")]
        case str(prompt), str(completion) if _first(fields, _SYSTEM_FIELDS):
            return _exchange(prompt, completion)
        case (str(), str()) | (list(), list()):
            return fields["prompt"] + fields["completion"]
    return _instruction_turns(fields) if "instruction" in fields else None


def _no_content(record: Fields, field: str | None, field_key: str | None) -> str:
    present = ", ".join(f"{name!r:.40}" for name, value in record.items() if value is not None) or "nothing"
    if field:
        return f"The record has no field {field!r}, only {present}. Add it, or name another."
    remedy = "Name the field or the column that is to be read 'text'"
    remedy += f", or set {field_key}" if field_key else ""
    return f"The record has no field 'text', 'messages' or 'instruction', only {present}. {remedy}."


def _instruction_turns(fields: Fields) -> list[Fields] | str:
    """Alpaca's `input` follows its `instruction` in one turn, and `history` has earlier pairs of turns."""
    if fields.keys().isdisjoint(_OUTPUT_FIELDS) and (others := sorted(fields.keys() - _QUESTION_FIELDS)):
        raise InputError(f"The record has an 'instruction' and {others[0]!r}, but no 'output'. Add it.")
    history = _listed(fields.get("history"), "The history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError("The history must be a list of pairs, each a question and its answer. Correct it.")
    asked = (_cell(fields, names) for names in (["instruction"], _INPUT_FIELDS))
    last = "\n".join(filter(None, asked)), _cell(fields, _OUTPUT_FIELDS)
    return [turn for pair in (*history, last) for turn in _exchange(*pair)] or ""


def _cell(fields: Fields, names: Iterable[str]) -> str:
    """Return the first of these fields as a text. An answer is often saved as a number."""
    value = next((fields[name] for name in names if fields.get(name, "") != ""), "")
    if not isinstance(value, str | int | float):
        raise InputError(f"{_shown(value)} is not a text. Give one.")
    return value if isinstance(value, str) else json.dumps(value)


def _exchange(question: Any, answer: Any) -> list[Fields]:
    return [
        {"role": role, "content": said} for role, said in (("user", question), ("assistant", answer)) if said
    ]


def _conversation(turns: list[Any], fields: Fields) -> Conversation:
    if media := [name for name in _MEDIA_FIELDS if fields.get(name)]:
        raise UnsupportedError(
            f"The record has {media[0]!r} beside its messages, which is not read. Remove it."
        )
    messages: list[Fields] = []
    for turn in turns:
        _add_turn(messages, turn)
    system = {"role": "system", "content": _first(fields, _SYSTEM_FIELDS)}
    if system["content"] and system != messages[0]:
        messages.insert(0, system)
    arguments = _parsed(fields.get("chat_template_kwargs"), "The template's arguments") or {}
    if isinstance(arguments, dict) and isinstance(documents := fields.get("documents"), list):
        arguments = arguments | {"documents": documents}
    return Conversation(messages, _tools(fields), arguments)


def _add_turn(messages: list[Fields], turn: Any) -> None:
    """Add the turn in OpenAI's form, where calls belong to the assistant's message that they follow."""
    fields = _fields(turn)
    if not isinstance(role := fields.pop("role", fields.pop("from", None)), str):
        raise InputError(f"The message {_shown(turn)} has no field 'role'. Add it.")
    name = next((name for name in ("content", "value", "text") if name in fields), "content")
    content, role = fields.pop(name, None), usual_role(role)
    kind, last = field_name(role).replace("-", "_"), messages[-1] if messages else {}
    if kind in _CALL_ROLES:
        if last.get("role") != "assistant":
            messages.append(last := {"role": "assistant"})
        if isinstance(content, str) and (thought := _THOUGHT.match(content)):
            last["reasoning_content"], content = thought[1].strip(), content[thought.end() :]
        last["tool_calls"] = [*last.get("tool_calls", ()), *_calls(content)]
        return
    if kind in _RESULT_ROLES and (name == "value" or "tool_calls" in last or last.get("role") == "tool"):
        role = "tool"
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    calls = _listed(fields.pop("tool_calls", None), "The calls") or _calls(fields.pop("function_call", []))
    messages.append(fields | {"role": role, "content": content} | ({"tool_calls": calls} if calls else {}))


def _calls(given: Any) -> list[Fields]:
    calls = _listed(given, "The function call")
    if given is None or not all(isinstance(call, dict) and "name" in call for call in calls):
        raise InputError(f"The function call {_shown(given)} has no 'name'. Add it, and its 'arguments'.")
    return [
        _as_function({"name": call["name"], "arguments": call.get("arguments", call.get("parameters", {}))})
        for call in calls
    ]


def _tools(fields: Fields) -> Any:
    """ShareGPT's text and OpenAI's older `functions` hold bare schemas, which templates expect wrapped."""
    if isinstance(fields.get("tools"), list):
        return fields["tools"]
    tools = _listed(_first(fields, ("tools", "functions")), "The tools")
    return [_as_function(tool) if isinstance(tool, dict) and "name" in tool else tool for tool in tools]


def _as_function(function: Fields) -> Fields:
    return {"type": "function", "function": function}


def _listed(value: Any, subject: str) -> list[Any]:
    """Return a list that may be given as JSON text, as its only item, or not at all."""
    value = _parsed(value, subject)
    return value if isinstance(value, list) else [] if value is None else [value]


def _parsed(value: Any, subject: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{subject} must be JSON, which {_shown(value)} is not ({error}). Correct it."
        ) from error


def _shown(value: Any) -> str:
    return f"{json.dumps(value, default=repr):.60}"
