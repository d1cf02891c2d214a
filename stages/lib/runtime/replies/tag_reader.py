"""Reads arguments that stand between tags, and passes them on as JSON while they arrive."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from stages.lib.runtime.replies.cursor import Cursor, Match, Reading, Unreadable, loosely
from stages.lib.runtime.replies.formats import Tags
from stages.lib.runtime.replies.json_reader import JsonReader, Write, decoded, escaped, spelt
from stages.lib.runtime.replies.pieces import JsonObject
from stages.lib.runtime.replies.schemas import alternatives, member, needs_quotes, type_of, types_of

if TYPE_CHECKING:
    from stages.lib.runtime.replies.calls import Call


class TagReader:
    def __init__(
        self, cursor: Cursor, tags: Tags, tail: str, sequels: Sequence[str], is_lenient: bool
    ) -> None:
        """`tail` is the pattern that ends a call, and `sequels` are those that may follow one."""
        self._cursor, self._tags, self._is_lenient = cursor, tags, is_lenient
        self._start, self._end, self._tail, self._sequels = (
            loosely(tags.start),
            loosely(tags.end),
            tail,
            sequels,
        )

    def read(self, call: "Call", schema: JsonObject) -> Reading[None]:
        call.write("{")
        separator = ""
        while start := (yield from self._cursor.take(self._start)):
            call.write(f"{separator}{spelt(key := start['key'].strip())}: ")
            choices = alternatives(member(schema, "properties", key), schema)
            types = set() if not self._is_lenient and needs_quotes(choices) else types_of(choices)
            if is_string := start.groupdict().get("is_string"):
                types = {"string"} if is_string == "true" else set()
            if self._tags.padding:
                yield from self._cursor.match(self._tags.padding)
            if "string" in types or not (yield from self._json(call)):
                yield from self._text(_Value(call.write, types), member(schema, "properties"))
            separator = ", "
        call.write("}")

    def sees_sequel(self) -> Reading[bool]:
        """Return whether a call can be over here."""
        return (yield from self._cursor.sees(*self._sequels)) or (yield from self._cursor.is_at_end())

    def _json(self, call: "Call") -> Reading[bool]:
        """Read the value as JSON, or stay and return False."""
        cursor, start, length = self._cursor, self._cursor.at, len(call.arguments)
        with suppress(Unreadable):
            if (yield from cursor.sees(r'[\[{"]')):
                yield from JsonReader(cursor).value(call.write)
                if (yield from cursor.take(self._end)) or (yield from cursor.sees(self._start, self._tail)):
                    return True
        if cursor.at > start:
            call.rewind(length)
        cursor.at = start
        return False

    def _text(self, value: "_Value", keys: Collection[str]) -> Reading[None]:
        """Read a value up to its end tag or, if the model left that out, up to the next tag.

        A value may itself spell a tag. So a tag counts only where the call can go on from it.
        """
        cursor, has_spelt_end = self._cursor, False
        tags = [self._end, self._start, self._tail] if self._is_lenient else [self._end]
        while found := (yield from cursor.until(tags, value.add)):
            cursor.at, is_end = found.end(), found.re.pattern == self._end
            if not (yield from self._counts(found, keys)):
                has_spelt_end |= is_end
                value.add(found[0])
            elif is_end:
                return value.close(self._tags.padding)
            elif has_spelt_end:
                break
            else:
                cursor.at = found.start()
                return value.close(self._tags.padding or self._tags.after)
        raise Unreadable

    def _counts(self, tag: Match, keys: Collection[str]) -> Reading[bool]:
        if tag.re.pattern == self._start:
            return tag["key"] in keys or self._cursor.text.endswith(self._tags.padding, 0, tag.start())
        cursor, start = self._cursor, self._cursor.at
        if tag.re.pattern == self._end:
            if not self._is_lenient or (yield from cursor.sees(self._start)):
                return True
            # The usual form is beyond doubt, whatever follows it.
            if (yield from cursor.sees(self._tail)) and cursor.text.endswith(
                self._tags.padding, 0, tag.start()
            ):
                return True
            yield from cursor.take(self._tail)
        is_over, cursor.at = (yield from self.sees_sequel()), start
        return is_over


class _Value:
    """Holds a value's text back until it can only be a string, or has ended."""

    def __init__(self, write: Write, types: Collection[str]) -> None:
        self._write, self._types = write, types
        self._held, self._is_string = "", False

    def add(self, text: str) -> None:
        self._held += text
        if not self._is_string and "string" in self._types:
            word = self._held.strip()
            if len(self._types) == 1 or (len(word) > len("false") and word[0] not in "[{-0123456789"):
                self._is_string = True
                self._write('"')
        if self._is_string:
            certain = self._held.removesuffix("\n")  # That may be the padding.
            self._held = self._held[len(certain) :]
            self._write(escaped(certain))

    def close(self, padding: str) -> None:
        text = self._held.removesuffix(padding)
        self._write(f'{escaped(text)}"' if self._is_string else spelt(typed(text, self._types)))


def typed(text: str, types: Collection[str]) -> Any:
    """Return the value of a text without quotes, for a parameter of these types."""
    try:
        value = decoded(text)
    except Unreadable:
        return text
    fits = type_of(value) in types or (type_of(value) == "integer" and "number" in types)
    return value if "string" not in types or (fits and not isinstance(value, str)) else text
