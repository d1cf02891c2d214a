"""Reads one tool call in any format, and forgives the slips that leave no doubt about what was meant."""

import json
from dataclasses import dataclass

from stages.lib.runtime.replies.cursor import Cursor, Match, Reading, Unreadable, loosely, with_groups
from stages.lib.runtime.replies.formats import CallFormat, Tags, marker
from stages.lib.runtime.replies.json_reader import JsonReader, decoded, spelt
from stages.lib.runtime.replies.options import ReplyOptions
from stages.lib.runtime.replies.pieces import Arguments, CallStart, Piece, ToolCall
from stages.lib.runtime.replies.tag_reader import TagReader

SHORT_ARGUMENTS = 64
"""A call is held back until its arguments are longer than this. So most bad calls never reach a client."""
_OBJECT_START = r'(?:\[\s*+)?\{\s*+"(?:name|arguments|parameters|type|function|id)"'


@dataclass
class Call:
    """A call as far as it has been read."""

    body: int
    """The place in the reply after what has shown this to be a call."""
    may_stream: bool = True
    name: str = ""
    arguments: str = ""
    """As standard JSON."""
    _sent: int = 0

    @property
    def has_begun(self) -> bool:
        """Whether a client is told of the call, whatever becomes of it."""
        return self.may_stream and bool(self.name) and len(self.arguments) > SHORT_ARGUMENTS

    def write(self, text: str) -> None:
        self.arguments += text

    def rewind(self, length: int) -> None:
        if self.has_begun:
            raise Unreadable
        self.arguments = self.arguments[:length]

    def news(self) -> list[Piece]:
        """Return the pieces that have not been given yet."""
        start: list[Piece] = [] if self._sent else [CallStart(self.name)]
        text, self._sent = self.arguments[self._sent :], len(self.arguments)
        return [*start, Arguments(text)] if text else []

    def ending(self) -> list[Piece]:
        """Return the last pieces of a call that is whole."""
        return [*self.news(), ToolCall(self.name, json.loads(self.arguments))]


class CallReader:
    """Reads the calls of one reply.

    Under a grammar it takes only what the grammar has checked. Anything else could break a promise.
    """

    def __init__(self, cursor: Cursor, format: CallFormat, options: ReplyOptions) -> None:
        self._cursor, self._format, self._functions = cursor, format, options.callable
        self._is_lenient = not options.needs_grammar
        openings = (format.opening, *format.other_openings)
        self._openings = [loosely(marker(each)) for each in openings if each]
        others = [*map(with_groups, format.other_heads * self._is_lenient)]
        self._heads = [] if format.is_object else [loosely(format.head), *others]
        self.closings = [*filter(None, [loosely(format.closing.lstrip("]"))])]
        self._has_opened = False
        """Whether the model has begun to write calls, so that a JSON object is likely to be another."""

    def starts(self, *, in_reasoning: bool) -> list[str]:
        """Return the patterns at which a call may begin, in the middle of a text."""
        if in_reasoning:
            return self._openings or self._heads
        reads_objects = self._format.is_object and self._is_lenient and (self.closings or self._has_opened)
        return [*self._openings, *self._heads, *([_OBJECT_START] if reads_objects else [])]

    def sees_object(self, *, after_call: bool) -> Reading[bool]:
        """Return whether a call may begin here with no marker, at the answer's start or after a call."""
        if not self._format.is_object:
            return False
        if self._is_lenient or after_call:
            return (yield from self._cursor.sees(_OBJECT_START))
        return not self._format.opening and (yield from self._cursor.sees(r'\{"name": "'))

    def read(self, call: Call, *, is_first: bool, after_call: bool) -> Reading[None]:
        """Read up to the end of the call. `is_first` says that the answer has no text before it."""
        cursor = self._cursor
        is_opened = bool((yield from cursor.take(*self._openings))) or after_call
        if not self._format.is_object:
            head = yield from cursor.expect(*self._heads)
            yield from self._headed(call, head, is_marked=is_opened or not self._openings)
            return
        yield from cursor.take(r"\[")
        yield from cursor.expect(r"\{")
        self._has_opened |= is_opened
        # An object in the middle of a text may be an example. It is a call only if a closing marker follows.
        call.body, call.may_stream = cursor.at, is_first or self._has_opened
        yield from self._members(call, is_marked=is_opened)
        if not (call.may_stream or (yield from cursor.sees(*self.closings))):
            raise Unreadable

    def skip_punctuation(self) -> Reading[None]:
        """Move past what follows a call, up to the next one or to text."""
        punctuation = [r"[,;}\]]"] if self._format.is_object else []
        while (yield from self._cursor.take(*self.closings, *punctuation)):
            pass

    def _name(self, call: Call, name: str, is_marked: bool) -> None:
        """A marker makes a call even of a function that was not offered, so that the caller can answer it."""
        if not (is_marked and name) and name not in self._functions:
            raise Unreadable
        call.name = name

    def _headed(self, call: Call, head: Match, *, is_marked: bool) -> Reading[None]:
        cursor, arguments = self._cursor, self._format.arguments
        call.body = cursor.at
        self._name(call, head["name"], is_marked)
        tails = [*filter(None, [loosely(self._format.tail)])]
        if not isinstance(arguments, Tags):
            yield from self._object(call, arguments.quote)
            yield from cursor.take(*tails)
            return
        sequels = [*self.closings, *self._openings, *self._heads]
        reader = TagReader(cursor, arguments, tails[0], sequels, self._is_lenient)
        function = self._functions.get(call.name)
        yield from reader.read(call, function.parameters if function else {})
        if not (yield from cursor.take(*tails)) and not (function and (yield from reader.sees_sequel())):
            raise Unreadable

    def _object(self, call: Call, quote: str | None = None) -> Reading[None]:
        if not (yield from self._cursor.sees(r"\{")):
            raise Unreadable
        yield from JsonReader(self._cursor, quote).value(call.write)

    def _members(self, call: Call, *, is_marked: bool) -> Reading[None]:
        """Read an object after its brace. An unknown key may be a stray argument, so it is unreadable."""
        cursor, reader = self._cursor, JsonReader(self._cursor)
        while (yield from cursor.sees('"')):
            key = yield from reader.string()
            yield from cursor.expect(":")
            if key == "function" and (yield from cursor.take(r"\{")):
                pass  # OpenAI's form has the name and the arguments one level down.
            elif key == "name" and not call.name:
                self._name(call, (yield from reader.string()), is_marked)
            elif key in ("arguments", "parameters") and not call.arguments:
                yield from self._arguments(call)
            elif key in ("id", "type"):
                yield from reader.value(lambda _: None)
            else:
                raise Unreadable
            yield from cursor.take(",")
        if not (yield from cursor.take(r"\}")):
            is_over = (yield from cursor.sees(*self.closings, r"\]")) or (yield from cursor.is_at_end())
            if not (is_over and call.arguments):
                raise Unreadable
        if not call.name or not (call.arguments or is_marked):
            raise Unreadable
        call.arguments = call.arguments or "{}"

    def _arguments(self, call: Call) -> Reading[None]:
        if (yield from self._cursor.take("null")):
            call.write("{}")
        elif (yield from self._cursor.sees('"')):
            arguments = decoded((yield from JsonReader(self._cursor).string()) or "{}")
            if not isinstance(arguments, dict):
                raise Unreadable
            call.write(spelt(arguments))
        else:
            yield from self._object(call)
