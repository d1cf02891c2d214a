"""Reads a user's own texts and conversations, for evaluation, calibration and `--messages` alike.

`files` turns each kind of file into records, and `forms` finds the text or the conversation in a record.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from stages.errors import InputError, UnsupportedError
from stages.lib.corpus.files import read_bytes, records_in, streamed_records
from stages.lib.corpus.forms import content_of, is_instruction, texts_of
from stages.lib.runtime.text.conversation import Conversation, parts

if TYPE_CHECKING:
    from stages.lib.runtime.text.codec import TextCodec


@dataclass(frozen=True)
class Document:
    """A text or a conversation that a model reads from its start. A plain file is one document."""

    content: str | Conversation
    where: str | None = None
    """Its place in a file of records, such as `line 3`."""
    is_instruction: bool = False
    """Whether it is an Alpaca record, which a model that has no chat template reads as a text."""


def read_documents(path: Path, field: str | None = None, *, field_key: str | None = None) -> list[Document]:
    """Return the file's documents that are not blank, or raise an `InputError` that names the line at fault.

    `field` is the field of each record that holds its content, if that is none of the usual ones.
    `field_key` is the config key that sets it, if there is one, which errors then suggest.
    The result depends on the file's bytes and its suffix alone.
    """
    documents = _documents(read_bytes(path), path, field, field_key)
    return [_without_parts(document, path) for document in documents]


def stream_texts(path: Path, field: str | None, field_key: str) -> Iterator[tuple[str, str]]:
    """Yield the place and the text of each line or record, blank ones too, in bounded memory."""
    for where, record in streamed_records(path, field):
        with _naming(path, where):
            yield (
                f"{path}, {where}",
                record
                if isinstance(record, str) and not field
                else _one_text(record, field or "text", field_key),
            )


def stream_pairs(path: Path, field: str | None, field_key: str) -> Iterator[tuple[str, tuple[str, str]]]:
    """Do the same for records that have a `query`, and a document or a list of them."""
    for where, record in streamed_records(path, field or "query"):
        with _naming(path, where):
            query = _one_text(record, "query", None)
            documents = texts_of(record, [field] if field else ["documents", "document", "text"], field_key)
        yield from ((f"{path}, {where}", (query, document)) for document in documents)


def _one_text(record: object, field: str, field_key: str | None) -> str:
    if len(texts := texts_of(record, [field], field_key)) != 1:
        raise InputError(f"The field {field!r} holds {len(texts)} texts. Give one in each record.")
    return texts[0]


def parse_conversation(data: bytes, path: Path) -> Conversation:
    """Return the one conversation that a file's bytes hold. It may show images."""
    first, *others = _documents(data, path, None, None)
    if not isinstance(first.content, Conversation):
        raise InputError(f"{path} is not valid JSON of a conversation. Give a plain text with --prompt-file.")
    if others:
        raise InputError(f"{path} holds {1 + len(others)} records. Give a file with one conversation.")
    return first.content


def encode(document: Document, codec: "TextCodec", path: Path) -> list[int]:
    """Return the document's token ids. Errors name `path`."""
    if isinstance(content := document.content, str):
        return codec.encode(content)
    if not codec.has_template and document.is_instruction:
        return codec.encode("\n\n".join(message["content"] for message in content.messages))
    if not codec.has_template:
        raise InputError(
            f"{path}, {document.where}: this is a conversation, and the checkpoint has no chat template. "
            'Give texts, as {"text": "..."}.'
        )
    arguments = {**content.template_arguments, "add_generation_prompt": False}
    try:
        return codec.encode_chat(replace(content, template_arguments=arguments))
    except InputError as error:
        raise InputError(
            f"{path}, {document.where}: the checkpoint's chat template refuses this conversation "
            f"({error.__cause__ or error}). Correct it, or remove it."
        ) from error


def _documents(data: bytes, path: Path, field: str | None, field_key: str | None) -> list[Document]:
    documents = []
    for where, record in records_in(data, path, field):
        with _naming(path, where):
            content = content_of(record, field, field_key)
        if isinstance(content, Conversation):
            documents.append(Document(content, where, not field and is_instruction(record)))
        elif content.strip():
            documents.append(Document(content, where))
    if not documents:
        raise InputError(f"{path}, line 1: the file is empty, or all its texts are. Give one that has text.")
    return documents


def _without_parts(document: Document, path: Path) -> Document:
    """Return the document with each message's content as one text."""
    if isinstance(conversation := document.content, str):
        return document
    if conversation.images:
        raise UnsupportedError(
            f"{path}, {document.where}: a message has an image, and only text can be read. Remove it."
        )
    if all(isinstance(message["content"], str) for message in conversation.messages):
        return document
    messages = [
        {**message, "content": "".join(part["text"] for part in parts(message))}
        for message in conversation.messages
    ]
    return replace(document, content=replace(conversation, messages=messages))


@contextmanager
def _naming(path: Path, where: str | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        cause = str(error)
        raise type(error)(f"{path}, {where}: {cause[0].lower()}{cause[1:]}") from error
