"""Reads a text that is still being written.

A reader is a generator that yields whenever it needs more text. So it is written as if it had the whole text,
and its result cannot depend on where the text was cut.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Match = Any
"""A match of the `regex` package, which unlike `re` can tell that a text may yet come to match."""

_PLACEHOLDERS = {
    "NAME": r'(?P<name>[^\s<>{}\[\]"`]{1,128}+)',
    "KEY": r'(?P<key>[^<>"\n]{1,256}+)',
    "IS_STRING": "(?P<is_string>true|false)",
}


class Unreadable(Exception):
    """The text is not what the reader needs."""


class Cursor:
    """A place in the text. Its methods take regular expressions."""

    def __init__(self) -> None:
        self.text, self.at = "", 0
        self.has_ended = False
        self.is_cut = False
        """Whether the text ended before the model had finished."""

    def match(self, pattern: str) -> Reading[Match | None]:
        """Move past the pattern, if it comes next."""
        while True:
            found = compiled(pattern).match(self.text, self.at, partial=not self.has_ended)
            if found is None:
                return None
            if self._is_certain(found):
                self.at = found.end()
                return found
            yield

    def take(self, *patterns: str) -> Reading[Match | None]:
        """Move past the first of the patterns that comes next, after any white space."""
        for pattern in patterns:
            if found := (yield from self.match(rf"\s*+{pattern}")):
                return found
        return None

    def expect(self, *patterns: str) -> Reading[Match]:
        if found := (yield from self.take(*patterns)):
            return found
        raise Unreadable

    def sees(self, *patterns: str) -> Reading[bool]:
        """Return whether `take` would succeed, and stay."""
        start, found = self.at, (yield from self.take(*patterns))
        self.at = start
        return found is not None

    def is_at_end(self) -> Reading[bool]:
        """Return whether the model finished here, but for white space."""
        return not (yield from self.sees(r"\S")) and not self.is_cut

    def until(self, patterns: Iterable[str], write: Callable[[str], object]) -> Reading[Match | None]:
        """Pass text on until one of the patterns begins, and stop before that. Return None at the end."""
        expressions = [*map(compiled, patterns)]
        while True:
            searched = (each.search(self.text, self.at, partial=not self.has_ended) for each in expressions)
            matches = [found for found in searched if found]
            start = min((found.start() for found in matches), default=len(self.text))
            write(self.text[self.at : start])
            self.at = start
            first = [found for found in matches if found.start() == start]
            if self.has_ended or (first and all(map(self._is_certain, first))):
                return max(first, key=lambda found: found.end(), default=None)
            yield

    def _is_certain(self, found: Match) -> bool:
        """A match at the end of the text may go on, unless its pattern ends as a tag does."""
        is_closed = found.end() < len(self.text) or found.re.pattern.endswith((">", r"\]"))
        return self.has_ended or (is_closed and not found.partial)


@cache
def compiled(pattern: str) -> Any:
    import regex  # A model with neither reasoning nor tools is spared the time.

    return regex.compile(pattern, regex.DOTALL)


@cache
def loosely(text: str) -> str:
    """Return the pattern for a part of a format. It takes any white space beside a tag, or none."""
    words = filter(None, re.split(r"\s+|(?<=[>\]])|(?=[<\[])", text))
    return with_groups(r"\s*+".join(map(re.escape, words)))


def with_groups(pattern: str) -> str:
    """Replace a format's placeholders with groups of the same name."""
    return re.sub("|".join(_PLACEHOLDERS), lambda name: _PLACEHOLDERS[name[0]], pattern)
