"""Turns text into tokens and back, with the checkpoint's own tokenizer and chat template."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from stages.errors import InputError
from stages.lib.models.facts import TOKENIZER_FOLDER

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextCodec:
    """Encodes and decodes text. Only encoding imports transformers, which takes seconds."""

    def __init__(self, model: Path) -> None:
        self._model = model
        self._folder = model / TOKENIZER_FOLDER
        self._encoder: Any = None

    def load_encoder(self) -> Any:
        """Return transformers' tokenizer, which is loaded on the first call."""
        if self._encoder is None:
            self._encoder = self._read_encoder()
        return self._encoder

    def _read_encoder(self) -> Any:
        if not any(self._folder.glob("tokenizer*")) and not any(self._folder.glob("vocab*")):
            raise InputError(
                "The checkpoint has no tokenizer files, so it cannot read text. Use --token-ids."
            )
        from transformers import AutoConfig, AutoTokenizer

        try:
            config = AutoConfig.from_pretrained(self._model, trust_remote_code=False)
            return AutoTokenizer.from_pretrained(self._folder, config=config, trust_remote_code=False)
        except Exception as error:  # tokenizers raises plain Exception
            raise InputError(
                f"The checkpoint's tokenizer does not load ({error}). Use --token-ids."
            ) from error

    def encode(self, text: str) -> list[int]:
        """Return the tokens of plain text, with the special tokens that the tokenizer adds."""
        return list(self.load_encoder()(_valid(text), verbose=False)["input_ids"])

    def encode_chat(self, text: str, images: int) -> list[int] | None:
        """Return a user's turn with a token for each image, or None without a template."""
        encoder = self.load_encoder()
        if not encoder.chat_template:
            return None
        content = [*[{"type": "image"}] * images, {"type": "text", "text": text}] if images else text
        try:
            turn = encoder.apply_chat_template(
                [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # A template raises whatever its expressions do.
            raise InputError(
                f"The checkpoint's chat template fails ({error}). Skip it with --no-chat."
            ) from error
        return list(encoder(_valid(turn), add_special_tokens=False, verbose=False)["input_ids"])

    @cached_property
    def _vocabulary(self) -> Tokenizer | None:
        try:
            return Tokenizer.from_file(str(self._folder / "tokenizer.json"))
        except Exception:  # Absent or damaged: token ids are generated all the same.
            return None

    def decoder(self) -> Callable[[Sequence[int]], str]:
        """Return a function from token ids to text. Without a tokenizer, the text is empty."""
        vocabulary = self._encoder or self._vocabulary
        if vocabulary is None:
            return lambda ids: ""
        return lambda ids: vocabulary.decode(ids, skip_special_tokens=True)


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError("The prompt has bytes that are not text. Give it in UTF-8.") from error
    return text


class TextStream:
    """Passes text on as its tokens arrive, holding back a character until all its bytes are there."""

    def __init__(self, decode: Callable[[Sequence[int]], str], emit: Callable[[str], None]) -> None:
        self._decode, self._emit = decode, emit
        self._context: list[int] = []
        """The tokens last shown: how a token is spelt can depend on the one before it."""
        self._held: list[int] = []

    def push(self, token: int) -> None:
        """Take the next token, and pass on whatever text it completes."""
        self._held.append(token)
        if (text := self._unshown()) and not text.endswith(INCOMPLETE):
            self._context, self._held = self._held, []
            self._emit(text)

    def flush(self) -> None:
        """Pass on the text that is still held back."""
        if text := self._unshown():
            self._emit(text)

    def _unshown(self) -> str:
        return self._decode(self._context + self._held)[len(self._decode(self._context)) :]
