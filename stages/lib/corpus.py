"""Reads a user's own text: a plain file, or JSON Lines of texts and conversations."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stages.errors import InputError, UnsupportedError
from stages.lib.runtime.conversation import Conversation, Message

if TYPE_CHECKING:
    from stages.lib.runtime.text import TextCodec

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
OTHER_SUFFIXES = (
    ".csv",
    ".tsv",
    ".xlsx",
    ".parquet",
    ".arrow",
    ".pdf",
    ".docx",
    ".rtf",
    ".gz",
    ".zst",
    ".zip",
)
FIELDS = ("messages", "conversations", "conversation", "text")
"""A record's content is in the first of these that it has, or else in `prompt` and `completion`."""
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


@dataclass(frozen=True)
class Document:
    """A text or a conversation that a model reads from its start. A plain file is one document."""

    content: str | Conversation
    where: str | None = None
    """Its place in a JSON file, such as `line 3`."""


def read_documents(path: Path, field: str | None = None) -> list[Document]:
    """Return the file's documents that are not blank, or raise an `InputError` that names the line at fault.

    `field` is the field of each JSON record that holds its content, if that is none of the usual ones.
    The result depends on the file's bytes and its suffix alone.
    """
    suffix = path.suffix.lower()
    if suffix in OTHER_SUFFIXES:
        raise UnsupportedError(f"{path} is a {suffix} file. Save it as plain text, or as JSON Lines.")
    text = _read_text(path)
    if suffix in JSON_SUFFIXES or _STARTS_AS_JSON.match(text):
        documents = [_document(path, where, record, field) for where, record in _records(path, text)]
    elif field:
        raise InputError(f"{path} is plain text, so it has no field {field!r}. Name no field, or give JSON.")
    else:
        documents = [Document(text)]
    documents = [each for each in documents if not isinstance(each.content, str) or each.content.strip()]
    if not documents:
        raise InputError(f"{path}, line 1: the file is empty, or all its texts are. Give one that has text.")
    return documents


def encode(document: Document, codec: "TextCodec", path: Path) -> list[int]:
    """Return the document's token ids. Errors name `path`."""
    if isinstance(content := document.content, str):
        return codec.encode(content)
    if not codec.has_template:
        raise InputError(
            f"{path}, {document.where}: this is a conversation, and the checkpoint has no chat template. "
            'Give texts, as {"text": "..."}.'
        )
    try:
        return codec.encode_chat(replace(content, template_arguments={"add_generation_prompt": False}))
    except InputError as error:
        raise InputError(
            f"{path}, {document.where}: the checkpoint's chat template refuses this conversation "
            f"({error.__cause__ or error}). Correct it, or remove it."
        ) from error


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the path of a file.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file in UTF-8.") from error
    return io.StringIO(text, newline=None).read()


def _records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Yield each JSON value with its place. The items of a file that is one list count as its values."""
    decoder, line, end = json.JSONDecoder(), 1, 0
    while start := re.compile(r"\S").search(text, end):
        line += text.count("\n", end, start.start())
        try:
            value, end = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: {_json_problem(error, line)}") from error
        if isinstance(value, list) and not _is_conversation(value):
            yield from ((f"line {line}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start.start(), end)


def _json_problem(error: Exception, line: int) -> str:
    cause = str(error)
    if isinstance(error, json.JSONDecodeError):
        place = f"column {error.colno}" if error.lineno == line else f"line {error.lineno}"
        cause = f"{error.msg.removesuffix(' at')} at {place}"
    return f"the record that starts here is not valid JSON ({cause}). Correct it, or remove it."


def _is_conversation(items: list[Any]) -> bool:
    return all(isinstance(item, dict) and ("role" in item or "from" in item) for item in items)


def _document(path: Path, where: str, record: Any, field: str | None) -> Document:
    try:
        content = _content(record, field) if isinstance(record, dict) else record
        json.dumps(content, ensure_ascii=False).encode()
        if isinstance(content, str):
            return Document(content, where)
        if not isinstance(content, list) or not content:
            raise InputError(f"{_shown(content)} is neither a text nor a list of messages. Give one of them.")
        tools = record.get("tools") if isinstance(record, dict) else None
        return Document(Conversation([_message(each) for each in content], tools or None), where)
    except UnicodeEncodeError as error:
        raise InputError(f"{path}, {where}: it has half of a surrogate pair. Remove that escape.") from error
    except InputError as error:
        raise type(error)(f"{path}, {where}: {error}") from error


def _content(record: dict[str, Any], field: str | None) -> Any:
    for name in [field] if field else FIELDS:
        if record.get(name) is not None:
            return record[name]
    prompt, completion = record.get("prompt"), record.get("completion")
    if not field and isinstance(prompt, str | list) and type(completion) is type(prompt):
        return record["prompt"] + record["completion"]
    wanted = repr(field) if field else "'text' or 'messages'"
    present = ", ".join(repr(name) for name, value in record.items() if value is not None) or "nothing"
    raise InputError(f"the record has no field {wanted}, only {present}. Add it, or name the field to read.")


def _message(message: Any) -> Message:
    if isinstance(message, dict) and "role" not in message and isinstance(message.get("from"), str):
        role = SHAREGPT_ROLES.get(message["from"], message["from"])
        message = {"role": role, "content": message.get("value")}
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError(f"the message {_shown(message)} has no field 'role'. Add it.")
    content = message.get("content")
    if content is None and not message.get("tool_calls"):
        raise InputError(f"a message of the {message['role']} has no field 'content'. Add it.")
    parts = content if isinstance(content, list) else [] if content is None else [content]
    return message | {"content": "".join(map(_text_of, parts))}


def _text_of(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise UnsupportedError(f"a message has {_shown(part)}, and only text can be read. Remove it.")
    return text


def _shown(value: Any) -> str:
    return f"{json.dumps(value):.60}"
