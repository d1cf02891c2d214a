"""Tokenizes a user's text and cuts it into windows, each of which a model reads with no other context."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from stages.errors import InputError
from stages.evaluate.options import TextOptions
from stages.evaluate.settings import FIELD_KEY
from stages.lib.corpus import Document, encode, read_documents
from stages.lib.models.facts import ModelFacts
from stages.lib.runtime.text.codec import TextCodec
from stages.progress import Progress
from stages.records import Record

PASSAGE_TOKENS = 64


@dataclass(frozen=True)
class ScoredPassage:
    """A run of scored tokens. Standard errors take passages as samples, and the report shows the worst."""

    where: str
    text: str
    tokens: int


@dataclass(frozen=True)
class TextWindow:
    context: list[int]
    """The tokens at its start, which are read and not scored."""
    scored: list[int]
    passages: list[ScoredPassage]


@dataclass(frozen=True)
class TextWindows(Record):
    """It does not name the limit on their length, so that limits which cut a text alike give equal bytes."""

    FILE = "windows.json"
    FORMAT = 2

    windows: list[TextWindow]

    @property
    def tokens(self) -> int:
        """The number of tokens that are scored."""
        return sum(len(window.scored) for window in self.windows)


def run(
    out: Path, options: TextOptions, progress: Progress, *, model: Path, files: Mapping[str, Path]
) -> None:
    (path,) = files.values()
    cut_text(path, TextCodec(model), ModelFacts.read(model).vocab_size, options, progress).write(out)


def cut_text(
    path: Path, codec: TextCodec, vocab_size: int, options: TextOptions, progress: Progress
) -> TextWindows:
    """Return windows in which every token of a document but its first is scored exactly once."""
    documents = read_documents(path, options.field, field_key=FIELD_KEY)
    spell = partial(codec.decode, skip_special_tokens=False)
    windows: list[TextWindow] = []
    room = options.max_tokens
    with progress.task("Tokenizing the text", len(documents)) as advance:
        for document in documents:
            token_ids = encode(document, codec, path)[: None if room is None else room + 1]
            if (largest := max(token_ids, default=0)) >= vocab_size:
                raise InputError(
                    f"{', '.join(filter(None, [str(path), document.where]))}: the tokenizer knows "
                    f"{spell([largest])!r}, but the model does not. Remove it from the text."
                )
            windows += _windows(document, token_ids, codec.opening, options.window, spell)
            advance(1)
            if room is not None and not (room := room - len(token_ids[1:])):
                break
    if not windows:
        raise InputError(f"{path}, line 1: no text has two tokens, so nothing is predicted. Give more text.")
    return TextWindows(windows)


def _windows(
    document: Document,
    token_ids: list[int],
    opening: list[int],
    length: int,
    spell: Callable[[list[int]], str],
) -> Iterator[TextWindow]:
    start, line = 1, 1 + spell(token_ids[:1]).count("\n")
    while start < len(token_ids):
        context = [*(opening if start > 1 else ()), token_ids[start - 1]]
        scored = token_ids[start : start + length - len(context)]
        passages = []
        for part in np.array_split(scored, math.ceil(len(scored) / PASSAGE_TOKENS)):
            text = spell(part.tolist())
            passages.append(ScoredPassage(document.where or f"line {line}", text, len(part)))
            line += text.count("\n")
        yield TextWindow(context, scored, passages)
        start += len(scored)
