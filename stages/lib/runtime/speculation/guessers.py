"""Guesses that need no model. Each guesser belongs to one answer, and knows nothing of any other."""

import sys
from typing import NamedTuple, Protocol

from stages.lib.runtime.completion import Completion
from stages.lib.runtime.speculation.estimates import Acceptance

_LONGEST_MATCH = 16
_CHANCE_BY_MATCH = (0.0, 0.15, 0.35, 0.6, 0.8, 0.92)
"""The first estimates for no match, and for matches of 1, 2 to 3, 4 to 7, 8 to 15 and more tokens."""
_CHANCE_IF_FORCED = 0.9
"""A grammar forces text, which the model may still spell with other tokens."""


class Guess(NamedTuple):
    token: int
    chance: float
    """The chance that this guess and all those before it are right."""


class Guesser(Protocol):
    def guess(self, most: int) -> list[Guess]:
        """Return up to `most` tokens that may follow the answer as it is now."""


class Lookup:
    """Finds the longest earlier match of the sequence's end, and guesses that what followed it follows again.

    The sequence is held as a text with a character for each token, since Python searches a text quickly.
    """

    def __init__(self, completion: Completion) -> None:
        self._answer, self._read = completion.token_ids, 0
        self._text = "".join(map(_character, completion.prompt.token_ids))
        self._acceptance = Acceptance(_CHANCE_BY_MATCH)
        self._length, self._source = self._search()

    def guess(self, most: int) -> list[Guess]:
        for token in self._answer[self._read :]:
            self._add(_character(token))
        self._read, chance = len(self._answer), 1.0
        # A match near the end runs into its own guesses, and so repeats them.
        following, guesses = self._text[self._source : self._source + most], []
        for ahead in range(most if self._length else 0):
            chance *= self._acceptance.chances[_grade(self._length + ahead)]
            guesses.append(Guess(ord(following[ahead % len(following)]), chance))
        return guesses

    def _add(self, character: str) -> None:
        self._text += character
        if self._length:
            self._acceptance.note(_grade(self._length), is_right := self._text[self._source] == character)
            if is_right:
                self._source, self._length = self._source + 1, self._length + 1
                return
        self._length, self._source = self._search()

    def _search(self) -> tuple[int, int]:
        """Return the length of the longest match, and where the token after its latest occurrence is."""
        text, length, end = self._text, 0, len(self._text) - 1
        while length < _LONGEST_MATCH and (start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = start + length
        return length, end


class Forced:
    """Guesses the tokens that the answer's grammar leaves no choice about."""

    def __init__(self, completion: Completion) -> None:
        self._answer, self._acceptance = completion.token_ids, Acceptance([_CHANCE_IF_FORCED])
        self._forced = getattr(completion.constraint, "forced", None)

    def guess(self, most: int) -> list[Guess]:
        if self._forced is None:
            return []
        self._acceptance.settle(self._answer)
        tokens, (chance,) = self._forced(most), self._acceptance.chances
        self._acceptance.expect(len(self._answer), [(token, 0) for token in tokens])
        return [Guess(token, chance**count) for count, token in enumerate(tokens, 1)]


def _character(token: int) -> str:
    return chr(min(token, sys.maxunicode))


def _grade(length: int) -> int:
    return min(length, _LONGEST_MATCH).bit_length()
