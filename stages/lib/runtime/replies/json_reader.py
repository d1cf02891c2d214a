"""Reads a JSON value as a model writes it, and passes it on as standard JSON while it arrives.

Beyond the standard it takes line breaks in strings, a comma before a closing bracket, and Python's constants.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from stages.lib.runtime.replies.cursor import Cursor, Reading, Unreadable

Write = Callable[[str], object]
MAX_DEPTH = 64
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPE = r"\\(?:u[dD][89abAB]..\\u....|u[^dD]...|u[dD][0-7]..|[^u])"
"""The two halves of a surrogate pair are read together."""


@dataclass(frozen=True)
class JsonReader:
    cursor: Cursor
    quote: str | None = None
    """That of a dialect, as `formats.Json` describes it."""

    def value(self, write: Write, depth: int = 0) -> Reading[None]:
        if depth > MAX_DEPTH:
            raise Unreadable
        if bracket := (yield from self.cursor.take(r"([\[{])")):
            yield from self._items(bracket[1], write, depth)
        elif (yield from self.cursor.sees(*self._quotes())):
            write('"')
            yield from self._characters(lambda text: write(escaped(text)))
            write('"')
        else:
            word = yield from self.cursor.expect(r"([\w.+-]++)")
            write(spelt(decoded(word[1])))

    def string(self) -> Reading[str]:
        parts: list[str] = []
        yield from self._characters(parts.append)
        return "".join(parts)

    def _items(self, bracket: str, write: Write, depth: int) -> Reading[None]:
        closing, separator = "}" if bracket == "{" else "]", ""
        write(bracket)
        while not (yield from self.cursor.take(re.escape(closing))):
            write(separator)
            if bracket == "{":
                bare = self.quote and (yield from self.cursor.take(r'([^:,{}<"]++)'))
                key = bare[1].rstrip() if bare else (yield from self.string())
                yield from self.cursor.expect(":")
                write(f"{spelt(key)}: ")
            yield from self.value(write, depth + 1)
            if not (yield from self.cursor.sees(re.escape(closing))):
                yield from self.cursor.expect(",")
            separator = ", "
        write(closing)

    def _quotes(self) -> Iterator[str]:
        yield '"'
        if self.quote:
            yield re.escape(self.quote)

    def _characters(self, write: Write) -> Reading[None]:
        quote = (yield from self.cursor.expect(*self._quotes()))[0].lstrip()
        ends = [r'"|\\'] if quote == '"' else [re.escape(quote)]
        while found := (yield from self.cursor.until(ends, write)):
            if found[0] == quote:
                self.cursor.at = found.end()
                return
            escape = yield from self.cursor.expect(_ESCAPE)
            write(decoded(f'"{escape[0]}"'))
        raise Unreadable


def decoded(text: str) -> Any:
    """Return the value of a whole text. It must be one that can be sent on, so NaN is unreadable."""
    try:
        value = json.loads(_CONSTANTS.get(text.strip(), text), strict=False)
        spelt(value).encode()
    except (ValueError, RecursionError) as error:
        raise Unreadable from error
    return value


def spelt(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def escaped(text: str) -> str:
    """Return the text as it stands between the quotes of a JSON string."""
    return spelt(text)[1:-1]
