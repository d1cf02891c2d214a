"""Turns text and conversations into tokens and back, as transformers did when the checkpoint was loaded."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from stages.errors import InputError
from stages.lib.models.facts import TOKENIZER_FOLDER
from stages.lib.models.text_facts import VOCABULARY_FILE, TextFacts
from stages.lib.runtime.text.control_tokens import ChatText, ControlTokens, Replacement
from stages.lib.runtime.text.conversation import Conversation, valid_text
from stages.lib.runtime.text.stream import TextStream
from stages.lib.runtime.text.vocabulary import Decoder, PythonVocabulary, Vocabulary

if TYPE_CHECKING:
    from stages.lib.runtime.text.chat_template import ChatTemplate


class TextCodec:
    """Encodes and decodes text. Threads may share it.

    It imports transformers only for a program of format 1, and for the few tokenizers that run Python code.
    """

    def __init__(
        self, model: Path, opening: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        """`opening` surrounds the reading of files that may come long after the program was loaded."""
        self._opening = opening
        self._model, self._folder = model, model / TOKENIZER_FOLDER
        self._is_format_1 = not (self._folder / TextFacts.FILE).is_file()
        self._template = cache(self._compile)

    @cached_property
    def facts(self) -> TextFacts:
        """What is known of the tokenizer. Raises `InputError` if the checkpoint has none that works."""
        try:
            if self._is_format_1:
                from stages.lib.models.tokenizer import text_facts

                return text_facts(self._transformers.tokenizer, self._folder)
            if (facts := TextFacts.read(self._folder)).problem:
                raise InputError(facts.problem)
            return facts
        except InputError as error:
            raise InputError(f"{error} Use --token-ids.") from error

    def load(self) -> None:
        """Read the tokenizer now, or raise `InputError` if the checkpoint has none that works."""
        _ = self._vocabulary

    @cached_property
    def opening(self) -> list[int]:
        """The BOS token, if the tokenizer starts every text with it."""
        first = self._vocabulary.encode("a", True)[:1]
        return first if first == [self.facts.bos_token_id] else []

    @property
    def has_template(self) -> bool:
        return bool(self.facts.templates or self.facts.image_templates)

    @cached_property
    def added_tokens(self) -> frozenset[str]:
        """The tokens that were added to the vocabulary, such as `<think>`."""
        return frozenset(token.content for token in self._vocabulary.added_tokens.values())

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Return the tokens of plain text. One that starts with the BOS token gets no second one."""
        is_infill = self.facts.fill_token is not None and self.facts.fill_token in text
        vocabulary = self._transformers if is_infill else self._vocabulary
        ids = vocabulary.encode(valid_text(text), add_special_tokens)
        return ids[1:] if add_special_tokens and self.opening and ids[:2] == self.opening * 2 else ids

    def template_source(self, conversation: Conversation) -> str | None:
        """Return the chat template that transformers would choose, or None if the checkpoint has none."""
        own, processors = self.facts.templates, self.facts.image_templates
        templates = (processors or own) if conversation.images else (own or processors)
        name = "tool_use" if conversation.tools and "tool_use" in templates else "default"
        if templates and name not in templates:
            raise InputError(
                f"None of the checkpoint's chat templates ({', '.join(templates)}) is named 'default'. "
                "Give a plain text, with --no-chat."
            )
        return templates.get(name)

    def render(self, conversation: Conversation) -> str:
        """Return the text that the model reads, which ends where its answer starts.

        It no longer shows who wrote a control token. So a prompt is made by `encode_chat`, and not from this.
        """
        return str(self._template(self.template_source(conversation)).render(conversation))

    def notes(self, conversation: Conversation) -> list[str]:
        """Return a note on each thing in the conversation that the template itself does not read."""
        return self._template(self.template_source(conversation)).notes(conversation)

    def encode_chat(self, conversation: Conversation, replacements: Sequence[Replacement] = ()) -> list[int]:
        """Return the tokens of the rendered conversation, in which the template has marked each image.

        Only the template writes control tokens. Where the conversation spells one, that stays text.
        """
        template, vocabulary = self._template(self.template_source(conversation)), self._vocabulary
        chat, control = template.render(conversation), template.control
        chat = control.replace(chat, replacements) if replacements else chat
        text = valid_text(str(chat))
        ids = None if any(map(control.occur_in, chat.texts)) else vocabulary.encode(text, False)
        if ids is None or self._has_other_control_tokens(ids, chat, control):
            ids = vocabulary.encode_apart(chat, control.names)
        # A processor's template, such as LLaVA's, may leave the BOS token to the tokenizer.
        is_processors = bool(conversation.images or not self.facts.templates)
        has_bos = not chat.texts[0] and chat.tokens[:1] == [self.facts.special_tokens.get("bos_token")]
        before, after = self._enclosing if is_processors and not has_bos else ([], [])
        return [*before, *ids, *after]

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """Return the text of the tokens. Without a tokenizer, it is empty."""
        return self._decoder.decode(token_ids, skip_special_tokens)

    def stream(self, after: Sequence[int] = ()) -> TextStream:
        """Return a decoder of one token at a time. `after` is the prompt, if the text continues it."""
        return TextStream(self._decoder, after)

    def token_bytes(self, token: int) -> bytes:
        """Return the bytes that a token adds in the middle of a text. They may be part of a character."""
        return self._decoder.token_bytes(token)

    def vocabulary_json(self) -> str:
        """Return the tokenizer in the format of the `tokenizers` library, which grammar libraries read."""
        return self._vocabulary.to_json()

    def digest(self) -> str:
        """Return the SHA-256 of the tokenizer's files, among which are its chat templates."""
        files = sorted(path for path in self._folder.rglob("*") if path.is_file())
        with self._opening():
            return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()

    def _has_other_control_tokens(self, ids: list[int], chat: ChatText, control: ControlTokens) -> bool:
        """A tokenizer can make a control token of another spelling, such as one in full-width letters."""
        added = self._vocabulary.added_tokens
        found = Counter(added[token].content for token in ids if token in added) - Counter(chat.tokens)
        return bool(found.keys() & control.names - {self.facts.special_tokens.get("unk_token")})

    @cached_property
    def _enclosing(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before and after every text."""
        bare, whole = (self._vocabulary.encode("a", adds) for adds in (False, True))
        start = whole.index(bare[0])
        return whole[:start], whole[start + len(bare) :]

    @cached_property
    def _vocabulary(self) -> Vocabulary | PythonVocabulary:
        facts = self.facts
        if (path := self._folder / VOCABULARY_FILE).is_file():
            return Vocabulary(Tokenizer.from_buffer(path.read_bytes()), facts)
        backend = getattr(self._transformers.tokenizer, "backend_tokenizer", None)
        return self._transformers if backend is None else Vocabulary(backend, facts)

    @property
    def _decoder(self) -> Decoder:
        return vars(self).get("_vocabulary") or self._decoder_of_ids

    @cached_property
    def _decoder_of_ids(self) -> Decoder:
        """Token ids need no tokenizer that works, and in format 1 they are spared transformers."""
        with suppress(OSError, ValueError, InputError):
            if not self._is_format_1:
                return self._vocabulary
            written = Tokenizer.from_buffer((self._folder / "tokenizer.json").read_bytes())
            return Vocabulary(written, TextFacts())
        return Decoder()

    @cached_property
    def _transformers(self) -> PythonVocabulary:
        from stages.lib.models.tokenizer import open_format_1, open_tokenizer

        with self._opening():
            if self._is_format_1:
                return PythonVocabulary(open_format_1(self._model))
            return PythonVocabulary(open_tokenizer(self._folder, class_name=self.facts.tokenizer_class))

    def _compile(self, source: str | None) -> "ChatTemplate":
        from stages.lib.runtime.text.chat_template import ChatTemplate  # A prompt of ids is spared Jinja.

        if source is None:
            raise InputError(
                "The checkpoint has no chat template, so it takes no messages, system prompt or tools. "
                "Give a plain text."
            )
        control = ControlTokens(self._vocabulary.added_tokens.values(), source, self.facts.control_tokens)
        return ChatTemplate(source, self.facts.special_tokens, control)
