"""Keeps an answer within a grammar, with llguidance. It needs the `serve` extra."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from stages.errors import InputError

_OPTIONS = '%llguidance {"no_forcing": true}\n'
"""llguidance would otherwise spell out, at every token, all the text that must follow. A schema of a few
kilobytes can make that gigabytes, with a long constant and `minItems`."""
_FEW_CHOICES = 32
"""Where more tokens than this are allowed, no text is taken to be forced."""


class GrammarConstraint:
    """Follows one answer through a grammar, and rules out the tokens that would leave it."""

    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer) -> None:
        self._matcher, self._tokenizer = matcher, tokenizer
        self._allowed: bytes | None = None
        """A bit for each token that may come next, once that has been worked out."""

    def mask(self, logits: np.ndarray) -> None:
        """Set the logits of those tokens to minus infinity. A finished answer has only stop tokens left."""
        bits = np.frombuffer(self._bitmask(), np.uint8)
        _check(self._matcher)
        # A model may have more logits than its tokenizer has tokens, and `count` pads those with zeros.
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        np.copyto(logits, -np.inf, where=~allowed)

    def accept(self, token_id: int) -> None:
        """Move past the token that was chosen."""
        self._allowed = None
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token_id)
        _check(self._matcher)

    def forced(self, most: int) -> list[int]:
        """Return up to so many tokens of the text that must come next, each as long as it can be."""
        tokens: list[int] = []
        ahead = self
        while len(tokens) < most and (token := ahead._forced_token()) is not None:
            if not tokens:
                ahead = GrammarConstraint(self._matcher.deep_copy(), self._tokenizer)
            tokens.append(token)
            ahead._allowed = None
            ahead._matcher.consume_token(token)
        return tokens

    def _bitmask(self) -> bytes:
        if self._allowed is None:
            self._allowed = self._matcher.compute_bitmask()
        return self._allowed

    def _forced_token(self) -> int | None:
        """Return the longest allowed token that no other allowed one contradicts."""
        if self._matcher.is_stopped():
            return None
        bits = np.frombuffer(self._bitmask(), np.uint8)
        if self._matcher.is_error() or np.count_nonzero(bits) > _FEW_CHOICES:
            return None
        allowed: list[int] = np.flatnonzero(np.unpackbits(bits, bitorder="little")).tolist()
        spelt = {self._tokenizer.decode_bytes([token]): token for token in allowed}
        for text in sorted(filter(None, spelt), key=len, reverse=True):
            if all(text.startswith(other) or other.startswith(text) for other in spelt):
                return spelt[text]
        return None


class GrammarCompiler:
    """Compiles grammars for one tokenizer."""

    def __init__(self, tokenizer_json: str, stop_token_ids: Sequence[int]) -> None:
        if not stop_token_ids:
            raise InputError("This model has no stop token, so an answer cannot end where its schema does.")
        try:
            self._tokenizer = LLTokenizer(tokenizer_json, eos_token=list(stop_token_ids))
        except ValueError as error:
            raise InputError(f"A schema cannot be enforced with this model's tokenizer: {error}.") from error

    def special_token(self, text: str) -> int | None:
        """Return the token that was added to the vocabulary for this text. A grammar must name it by id."""
        tokens = self._tokenizer.tokenize_str(text, parse_special=True)
        return tokens[0] if len(tokens) == 1 and self._tokenizer.is_special_token(tokens[0]) else None

    def constraints(self, lark: str, count: int) -> list[GrammarConstraint]:
        """Return a constraint for each of so many answers."""
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, _OPTIONS + lark, log_level=0, limits=limits)
        _check(matcher)
        return [GrammarConstraint(matcher.deep_copy(), self._tokenizer) for _ in range(count)]


def grammar_fault(lark: str) -> str:
    """Return why a grammar that names no token does not compile, or an empty text if it does."""
    limits = LLParserLimits(verbose_errors=False)
    fails, messages = LLMatcher.validate_grammar_with_warnings(_OPTIONS + lark, limits=limits)
    return _cause(messages[0]) if fails else ""


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = _cause(matcher.get_error())
        raise InputError(f"The schema cannot be enforced, so simplify it. llguidance says: {cause}")


def _cause(error: str) -> str:
    """The other lines quote our grammar, which the user did not write."""
    return error.partition("\n")[0].rpartition("JSON schema: ")[2]
