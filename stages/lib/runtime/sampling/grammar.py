"""Keeps an answer within a grammar, with llguidance. It needs the `serve` extra."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from stages.errors import InputError

_OPTIONS = '%llguidance {"no_forcing": true}\n'
"""llguidance would otherwise spell out, at every token, all the text that must follow. A schema of a few
kilobytes can make that gigabytes, with a long constant and `minItems`."""


class GrammarConstraint:
    """Follows one answer through a grammar, and rules out the tokens that would leave it."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def mask(self, logits: np.ndarray) -> None:
        """Set the logits of those tokens to minus infinity. A finished answer has only stop tokens left."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _check(self._matcher)
        # A model may have more logits than its tokenizer has tokens, and `count` pads those with zeros.
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        np.copyto(logits, -np.inf, where=~allowed)

    def accept(self, token_id: int) -> None:
        """Move past the token that was chosen."""
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token_id)
        _check(self._matcher)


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
        return [GrammarConstraint(matcher.deep_copy()) for _ in range(count)]


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        # The other lines quote our grammar, which the user did not write.
        cause = matcher.get_error().partition("\n")[0].rpartition("JSON schema: ")[2]
        raise InputError(f"The schema cannot be enforced, so simplify it. llguidance says: {cause}")
