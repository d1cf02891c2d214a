"""A vocabulary turns text into tokens and back."""

import re
import secrets
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any

from tokenizers import AddedToken, Tokenizer
from tokenizers.decoders import ByteLevel

from stages.errors import InputError, UnsupportedError
from stages.lib.models.text_facts import TextFacts
from stages.lib.runtime.text.control_tokens import ChatText

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
"""Where a tokenizer cleans up spaces, these lose theirs."""
_MAY_BECOME_SPACED = re.compile(r"( ('[vr]?|n'?)?)+$")


class Decoder:
    """Turns tokens into text. This base serves a checkpoint with no tokenizer, whose text is empty."""

    @cached_property
    def added_tokens(self) -> dict[int, AddedToken]:
        return {}

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The spelling of each token that a text leaves out."""
        return {at: token.content for at, token in self.added_tokens.items() if not self.is_shown(at)}

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return ""

    def settled(self, token_ids: Sequence[int]) -> str:
        """Return the start of the tokens' text that no later token can change."""
        return self.decode(token_ids).rstrip(INCOMPLETE)

    def is_shown(self, token: int) -> bool:
        """Return whether a token is part of the text. Special tokens and unknown ids are not."""
        return False

    def fixed_text(self, token: int) -> str | None:
        """Return a token's text, if that neither depends on its neighbours nor changes theirs."""
        return None

    def token_bytes(self, token: int) -> bytes:
        """Return the bytes that a token adds in the middle of a text. They may be part of a character."""
        once, twice = (self.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        return twice[len(once) :].encode()


class Vocabulary(Decoder):
    """A tokenizer of the `tokenizers` library, which is what nearly all of transformers' classes build."""

    def __init__(self, tokenizer: Tokenizer, facts: TextFacts) -> None:
        self._tokenizer, self._cleans_up_spaces = tokenizer, facts.cleans_up_spaces
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = facts.splits_special_tokens
        steps = tokenizer.decoder.__getstate__() if tokenizer.decoder else b""
        self._is_byte_level, self._has_byte_tokens = b'"ByteLevel"' in steps, b'"ByteFallback"' in steps
        self._only_joins_bytes = isinstance(tokenizer.decoder, ByteLevel) and not facts.cleans_up_spaces
        self._decode_one = lru_cache(maxsize=4096)(tokenizer.decode)
        self._renamed = cache(partial(_RenamedTokenizer, tokenizer, facts.special_tokens.get("unk_token")))

    @cached_property
    def added_tokens(self) -> dict[int, AddedToken]:
        return self._tokenizer.get_added_tokens_decoder()

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the methods for batches let other threads run meanwhile.
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_apart(self, chat: ChatText, control: frozenset[str]) -> list[int]:
        """Return the ids of a conversation whose only control tokens are those that it is cut at."""
        return self._renamed(control).encode(chat)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        text = self._tokenizer.decode(list(token_ids), skip_special_tokens=skip_special_tokens)
        for spaced in _SPACED if self._cleans_up_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def settled(self, token_ids: Sequence[int]) -> str:
        end = len(token_ids)
        while end and self._byte_of(token_ids[end - 1]) is not None:
            end -= 1  # One bad byte spoils a whole run of them.
        text = super().settled(token_ids[:end])
        return _MAY_BECOME_SPACED.sub("", text) if self._cleans_up_spaces else text

    def is_shown(self, token: int) -> bool:
        added = self.added_tokens.get(token)
        return not added.special if added else self._tokenizer.id_to_token(token) is not None

    def fixed_text(self, token: int) -> str | None:
        if self._only_joins_bytes and INCOMPLETE not in (text := self._decode_one((token,))):
            return text
        return None

    def token_bytes(self, token: int) -> bytes:
        name = self._tokenizer.id_to_token(token) or ""
        if (byte := self._byte_of(token)) is not None:
            return bytes([byte])
        if self._is_byte_level and set(name) <= _byte_alphabet().keys():
            return bytes(_byte_alphabet()[letter] for letter in name)
        return super().token_bytes(token)

    def to_json(self) -> str:
        return self._tokenizer.to_str()

    def _byte_of(self, token: int) -> int | None:
        match = self._has_byte_tokens and _BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or "")
        return int(match[1], 16) if match else None


class _RenamedTokenizer:
    """A tokenizer whose control tokens have secret names, so that their usual ones are ordinary text.

    Encoding the pieces of a conversation one by one would not do. SentencePiece would put a space before
    each, and some tokens swallow the spaces beside them.
    """

    def __init__(self, original: Tokenizer, unknown: str | None, control: frozenset[str]) -> None:
        self._tokenizer = Tokenizer(original.model)  # The model is shared, not copied.
        self._tokenizer.normalizer = original.normalizer
        self._tokenizer.pre_tokenizer = original.pre_tokenizer
        added, secret = original.get_added_tokens_decoder(), secrets.token_hex(16)
        self._control = {at: token.content for at, token in added.items() if token.content in control}
        if original.encode_special_tokens:
            added = {at: token for at, token in added.items() if not token.special}
        self._names: dict[str, str] = {}
        for at, token in added.items():
            if at in self._control:
                self._names[token.content] = name = f"<{secret}:{at}>"
                added[at] = AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
        self._tokenizer.add_tokens(list(added.values()))
        self._original_ids = {self._tokenizer.token_to_id(token.content): at for at, token in added.items()}
        self._unknown = unknown

    def encode(self, chat: ChatText) -> list[int]:
        text = str(replace(chat, tokens=[self._names.get(token, token) for token in chat.tokens]))
        encoding, model, ids = self._tokenizer.encode_batch([text])[0], self._tokenizer.model, []
        for token, name in zip(encoding.ids, encoding.tokens, strict=True):
            # Where a model's ids have gaps, an added token can get the id of one of the model's own.
            if token in self._original_ids and name != model.id_to_token(token):
                ids.append(self._original_ids[token])
            elif self._control.get(token, self._unknown) != self._unknown:
                # A unigram model has control tokens among its own pieces, so it gets them letter by letter.
                ids += [piece.id for letter in self._control[token] for piece in model.tokenize(letter)]
            else:
                ids.append(token)
        return ids


class PythonVocabulary(Decoder):
    """transformers' own tokenizer, for what only its Python code can do."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self._size = tokenizer, len(tokenizer)
        self._lock = threading.Lock()  # It changes itself as it encodes.

    @cached_property
    def added_tokens(self) -> dict[int, AddedToken]:
        return dict(self.tokenizer.added_tokens_decoder)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        with self._lock:
            return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def encode_apart(self, chat: ChatText, control: frozenset[str]) -> list[int]:
        """Return the ids of a conversation whose only control tokens are those that it is cut at."""
        id_of = {token.content: at for at, token in self.added_tokens.items() if token.content in control}
        reserved = set(id_of.values()) - {self.tokenizer.unk_token_id}
        ids: list[int] = []
        for text, token in zip(chat.texts, [*chat.tokens, None], strict=True):
            with self._lock:
                own = self.tokenizer.encode(
                    text, add_special_tokens=False, split_special_tokens=True, verbose=False
                )
            if made := reserved.intersection(own):
                name = self.added_tokens[min(made)].content
                raise InputError(f"This tokenizer cannot read {name} as text. Leave it out of the messages.")
            ids += own if token is None else [*own, id_of[token]]
        return ids

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        known = [token for token in token_ids if token < self._size]
        return str(self.tokenizer.decode(known, skip_special_tokens=skip_special_tokens))

    def is_shown(self, token: int) -> bool:
        return token < self._size and token not in self.tokenizer.all_special_ids

    def to_json(self) -> str:
        raise UnsupportedError(f"{type(self.tokenizer).__name__} has no form that a grammar can read.")


@cache
def _byte_alphabet() -> dict[str, int]:
    """Return the byte of each letter of a byte-level vocabulary. Unprintable ones start at U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + at): byte for at, byte in enumerate(others)}
