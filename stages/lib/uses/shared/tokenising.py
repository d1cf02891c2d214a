"""Turns texts and pairs of texts into the tokens that sentence-transformers would give the model."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers

from stages.errors import InputError, UnsupportedError
from stages.lib.models.facts import TOKENIZER_FOLDER, ModelFacts
from stages.lib.models.text_facts import VOCABULARY_FILE, TextFacts
from stages.lib.runtime.text.codec import TextCodec
from stages.lib.runtime.text.conversation import Conversation, valid_text
from stages.lib.uses.shared.settings import TextSettings

Text = str | tuple[str, str] | Sequence[int]
"""A text, a pair of texts that are read together, or the ids of a text with all its special tokens."""

MAX_CHARACTERS = 1 << 22
"""A longer text is refused, since all of it would be tokenised only to be cut."""
_TOKENISED_AT_ONCE = 256


class TextError(InputError):
    """Says what is wrong with one of a call's texts, which are numbered from 0."""

    def __init__(self, number: int, problem: str) -> None:
        super().__init__(f"Text {number} {problem}")
        self.number, self.problem = number, problem


@contextmanager
def naming(places: Sequence[str]) -> Iterator[None]:
    """Have an error name a text by its place in a file, and not by its number."""
    try:
        yield
    except TextError as error:
        raise InputError(f"{places[error.number]}: the text {error.problem}") from error


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    types: list[int] | None = None
    """Each token's type, which tells the two texts of a pair apart. None means that all are 0."""
    unpooled: int = 0
    """How many leading tokens are left out of pooling."""
    dropped: int = 0
    """How many tokens were cut off."""


@dataclass(frozen=True)
class _Frame:
    """The special tokens that a tokenizer puts before, between and after the texts of one input."""

    ids: list[list[int]]
    types: list[list[int]]
    text_types: list[int]

    @property
    def length(self) -> int:
        return sum(map(len, self.ids))


class TextTokeniser:
    """Threads may share it. `opening` surrounds the reading of the tokenizer, at the first text."""

    def __init__(
        self, model: Path, limit: int, opening: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        facts = ModelFacts.read(model)
        self._settings, self._vocab_size, self.limit = TextSettings.of(facts), facts.vocab_size, limit
        self._folder, self._opening = model / TOKENIZER_FOLDER, opening
        self._facts, self._codec = TextFacts.read(self._folder), TextCodec(model, opening)

    @property
    def reads_text(self) -> bool:
        return self._facts.problem is None

    def tokenise(self, texts: Sequence[Text], prompt: str = "", *, truncate: bool = True) -> list[Tokens]:
        """Return each input's tokens. One that is too long is cut, or without `truncate` refused."""
        checked = [self._checked(number, text) for number, text in enumerate(texts)]
        found: list[Tokens] = []
        for start in range(0, len(checked), _TOKENISED_AT_ONCE):
            found += self._tokenise(checked[start : start + _TOKENISED_AT_ONCE], valid_text(prompt))
        for number, tokens in enumerate(found):
            if tokens.dropped and not truncate:
                raise TextError(
                    number,
                    f"has {len(tokens.ids) + tokens.dropped} tokens, and this program takes "
                    f"{self.limit}. Split it, or let it be truncated.",
                )
            if len(tokens.ids) <= tokens.unpooled:
                raise TextError(number, "gives this model no token to read. Leave it out.")
            if max(tokens.ids) >= self._vocab_size:
                raise TextError(number, f"has the token {max(tokens.ids)}, which the model lacks.")
        return found

    def is_framed(self, ids: Sequence[int]) -> bool:
        """Say whether the ids have this tokenizer's special tokens around them, as another's would not."""
        before, after = self._frames[0].ids
        ends = [*ids[: len(before)], *ids[max(len(ids) - len(after), 0) :]]
        return bool(ends) and ends == before + after

    def _checked(self, number: int, text: Any) -> tuple[str, ...] | list[int]:
        parts: list[Any] = list(text) if hasattr(text, "__len__") and not isinstance(text, str) else [text]
        if len(parts) == (1 if isinstance(text, str) else 2) and all(isinstance(x, str) for x in parts):
            if (length := sum(map(len, parts))) > MAX_CHARACTERS:
                raise TextError(
                    number, f"has {length:,} characters. The limit is {MAX_CHARACTERS:,}. Split it."
                )
            return tuple(map(valid_text, parts))
        if isinstance(text, bytes | dict | Integral) or not all(
            isinstance(x, Integral) and int(x) >= 0 for x in parts
        ):
            raise TextError(number, f"is {text!r:.60}. Give a string, or a list of token ids.")
        if len(parts) > self.limit:
            raise TextError(number, f"has {len(parts)} token ids, and this program takes {self.limit}.")
        return list(map(int, parts))

    def _tokenise(self, texts: list[tuple[str, ...] | list[int]], prompt: str) -> list[Tokens]:
        if self._settings.template is not None:
            return [Tokens(x) if isinstance(x, list) else self._through_template(x, prompt) for x in texts]
        prompted = [x if isinstance(x, list) else (prompt + x[0], *x[1:]) for x in texts]
        # A query is the first text of many pairs, and is tokenised once.
        distinct = list({part: None for x in prompted if isinstance(x, tuple) for part in x})
        ids = dict(zip(distinct, self._encode(distinct), strict=True)) if distinct else {}
        unpooled = 0
        if prompt and distinct and not self._settings.head.pools_prompt:
            unpooled = len(self._frames[0].ids[0]) + len(self._encode([prompt])[0])
        return [
            Tokens(x) if isinstance(x, list) else self._framed([ids[part] for part in x], unpooled)
            for x in prompted
        ]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def _framed(self, texts: list[list[int]], unpooled: int) -> Tokens:
        frame, lengths = self._frames[len(texts) - 1], list(map(len, texts))
        kept = _longest_first(lengths, self._room(frame.length))
        ids, types = [*frame.ids[0]], [*frame.types[0]]
        for index, (text, length) in enumerate(zip(texts, kept, strict=True)):
            ids += text[len(text) - length :] if self._settings.cuts_start else text[:length]
            ids += frame.ids[index + 1]
            types += [frame.text_types[index]] * length + frame.types[index + 1]
        has_types = self._facts.gives_token_types and any(types)
        return Tokens(ids, types if has_types else None, unpooled, sum(lengths) - sum(kept))

    def _through_template(self, texts: tuple[str, ...], prompt: str) -> Tokens:
        """A cut keeps what the template writes after the last text, since the model answers from there."""
        ids = self._render(texts, prompt)
        if len(ids) <= self.limit:
            return Tokens(ids)
        one, other = (self._render((filler,) * len(texts), prompt) for filler in ("0", "1 2 3 4"))
        alike = itertools.takewhile(bool, map(int.__eq__, reversed(one), reversed(other)))
        ending = one[len(one) - sum(alike) :]
        return Tokens(ids[: self._room(len(ending))] + ending, dropped=len(ids) - self.limit)

    def _render(self, texts: tuple[str, ...], prompt: str) -> list[int]:
        roles = ("user",) if len(texts) == 1 else ("query", "document")
        turns = [("system", prompt)] * bool(prompt) + list(zip(roles, texts, strict=True))
        messages = [{"role": role, "content": text} for role, text in turns]
        arguments = {"add_generation_prompt": False, **(self._settings.template or {})}
        conversation = Conversation(messages, template_arguments=arguments)
        if len(texts) > 1 and not all(
            role in (self._codec.template_source(conversation) or "") for role in roles
        ):
            raise UnsupportedError(
                "The checkpoint's chat template does not write the roles 'query' and 'document', so it "
                "cannot score a pair. Take a revision for sentence-transformers, whose template does."
            )
        return self._codec.encode_chat(conversation)

    def _room(self, special_tokens: int) -> int:
        if special_tokens >= self.limit:
            raise InputError(
                f"A length of {self.limit} leaves no room beside the special tokens. Raise ctx_len."
            )
        return self.limit - special_tokens

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        if self._facts.problem:
            raise InputError(f"{self._facts.problem} Give token ids.")
        with self._opening():
            if not (path := self._folder / VOCABULARY_FILE).is_file():
                raise UnsupportedError(
                    f"{self._facts.tokenizer_class} runs Python code. Add a tokenizer.json."
                )
            tokenizer = Tokenizer.from_buffer(path.read_bytes())
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = self._facts.splits_special_tokens
        if self._settings.lower_case:
            steps = [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
            tokenizer.normalizer = normalizers.Sequence(steps)
        return tokenizer

    @cached_property
    def _frames(self) -> list[_Frame]:
        """The frames of one text and of a pair, as the tokenizer shows them on texts of one letter."""
        frames = []
        for count in (1, 2):
            encoding = self._tokenizer.encode("a", "a" if count == 2 else None)
            frame = _Frame([[] for _ in range(count + 1)], [[] for _ in range(count + 1)], [0] * count)
            gap = 0
            for token, kind, text in zip(encoding.ids, encoding.type_ids, encoding.sequence_ids, strict=True):
                if text is None:
                    frame.ids[gap].append(token)
                    frame.types[gap].append(kind)
                else:
                    gap, frame.text_types[text] = text + 1, kind
            frames.append(frame)
        return frames


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """Return the lengths that fit. Of a pair the longer text is cut, and if need be both to half the room."""
    if sum(lengths) <= room or len(lengths) == 1:
        return [min(length, room) for length in lengths]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
