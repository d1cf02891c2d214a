"""Finds the tokens with which every conversation starts that has a given opening.

A template may write a message differently once another follows, and a tokenizer may join the end of one text
to the start of the next. So we continue the opening in several ways, and keep the tokens that all agree on.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from stages.errors import InputError, UnsupportedError
from stages.lib.corpus.files import read_bytes, records_in
from stages.lib.corpus.forms import MESSAGE_FIELDS, content_of
from stages.lib.models.facts import ModelFacts
from stages.lib.runtime.text.codec import TextCodec
from stages.lib.runtime.text.conversation import Conversation, Message, parts
from stages.lib.sizes import format_size
from stages.prefixes.options import OpeningOptions
from stages.progress import Progress
from stages.records import Record

MAX_BYTES = 16 * 2**20
_OPEN_ENDED = "continue_final_message"
_SEQUELS = ("a", " b", "\n", "\n\n0", ".")
"""Texts that may come next, which tokenizers join to what stands before in different ways."""
_LONGEST_HEADER = 8
"""A template starts a message with at most this many tokens."""
_STAND_IN = {"role": "user", "content": "Hello"}


@dataclass(frozen=True)
class Opening(Record):
    FILE = "opening.json"
    FORMAT = 3

    name: str
    """The name of the user's file."""
    token_ids: tuple[int, ...]


def run(
    out: Path, options: OpeningOptions, progress: Progress, *, model: Path, files: Mapping[str, Path]
) -> None:
    ((name, path),) = files.items()
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"The prefix {path} is over {format_size(MAX_BYTES)}. Give a shorter one.")
    records = [record for _, record in records_in(read_bytes(path), path, None)]
    try:
        if len(records) != 1:
            raise InputError(f"It holds {len(records)} records. Give each opening a file of its own.")
        ids = opening_tokens(records[0], TextCodec(model), ModelFacts.read(model).stop_token_ids)
        if len(ids) + 2 > options.ctx_len:
            raise InputError(
                f"It has {len(ids)} tokens, which leaves no room in a ctx_len of {options.ctx_len}. "
                "Raise ctx_len."
            )
    except InputError as error:
        raise type(error)(f"The prefix {path} cannot be used. {error}") from error
    Opening(name, tuple(ids)).write(out)


def opening_tokens(record: object, codec: TextCodec, turn_ends: tuple[int, ...]) -> list[int]:
    """Return the tokens of the opening that a record of a file holds."""
    if has_no_turns := isinstance(record, dict) and _has_no_turns(record):
        record = record | {"messages": [_STAND_IN]}
    if isinstance(content := content_of(record, None, None), Conversation):
        ids = _conversation_tokens(
            content, content.messages[: -1 if has_no_turns else None], codec, turn_ends
        )
    elif not (text := content.rstrip()):
        raise InputError("It is empty. Give a file that has text.")
    elif codec.has_template:
        system = Conversation([{"role": "system", "content": text}], None, {_OPEN_ENDED: True})
        ids = _conversation_tokens(system, system.messages, codec, turn_ends)
    else:
        ids = _common([codec.encode(text + sequel) for sequel in _SEQUELS])
    if not ids:
        raise InputError("No token of it stays the same once more text follows. Give a longer one.")
    return ids


def _has_no_turns(record: dict[str, object]) -> bool:
    """Say whether a record has only a system prompt or tools, which no whole conversation does."""
    return not any(map(record.get, MESSAGE_FIELDS)) and bool(record.get("system") or record.get("tools"))


def _conversation_tokens(
    given: Conversation, messages: Sequence[Message], codec: TextCodec, turn_ends: tuple[int, ...]
) -> list[int]:
    """`given` has the tools and the template's arguments that go with the messages."""
    if given.images:
        raise UnsupportedError("It has an image, and a prefix holds only text. End it before the image.")
    arguments = dict(given.template_arguments)
    is_open = bool(arguments.pop(_OPEN_ENDED, False) and messages)
    starts = [_lengthened(messages, sequel) for sequel in ("", *_SEQUELS)] if is_open else [messages]
    trials = [Conversation(each, given.tools, arguments) for start in starts for each in _continued(start)]
    # A prompt's last token is always run, for its logits.
    ids = _common([codec.encode_chat(trial)[:-1] for trial in trials])
    _refuse_todays_date(trials[0], codec)
    # The start of the next message is left out, since it may have another role than we tried.
    ends = [at + 1 for at, token in enumerate(ids) if token in turn_ends and len(ids) - at <= _LONGEST_HEADER]
    return ids[: ends[-1]] if ends and not is_open else ids


def _lengthened(messages: Sequence[Message], sequel: str) -> list[Message]:
    *earlier, last = messages
    return [*earlier, {**last, "content": "".join(part["text"] for part in parts(last)) + sequel}]


def _continued(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """Yield prompts that start with these messages."""
    if messages and messages[-1]["role"] in ("user", "tool"):
        yield messages
        messages = [*messages, {"role": "assistant", "content": "Hello"}]
    for sequel in _SEQUELS:
        yield [*messages, {"role": "user", "content": f"{sequel}?"}]


def _refuse_todays_date(prompt: Conversation, codec: TextCodec) -> None:
    """A template that asks for the time fails if we give it a text in place of that function."""
    try:
        codec.render(replace(prompt, template_arguments={**prompt.template_arguments, "strftime_now": ""}))
    except InputError:
        raise UnsupportedError(
            "The chat template writes today's date into it, so tomorrow no prompt would start with it. Fix "
            "the date in the file and in requests, as Llama's template lets you with `date_string` in "
            "`chat_template_kwargs`, or use another template."
        ) from None


def _common(sequences: list[list[int]]) -> list[int]:
    agreed = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*sequences, strict=False))
    return [tokens[0] for tokens in agreed]
