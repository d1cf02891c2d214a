"""Splits a model's reply into reasoning, content and tool calls, as its text arrives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from stages.lib.runtime.replies.calls import Call, CallReader
from stages.lib.runtime.replies.cursor import Cursor, Match, Reading, Unreadable
from stages.lib.runtime.replies.formats import CallFormat
from stages.lib.runtime.replies.json_reader import spelt
from stages.lib.runtime.replies.options import ReplyOptions
from stages.lib.runtime.replies.pieces import BrokenCall, Piece, Reasoning, ToolCall


class Kind(Enum):
    """What a stretch of text is."""

    CONTENT = auto()
    REASONING = auto()
    DROPPED = auto()


ReadCalls = Callable[[str, dict[str, str]], list[ToolCall]]
"""Takes a region's whole text and what its patterns captured, or raises `Unreadable`."""


@dataclass(frozen=True)
class Region:
    """A part of a reply that lies between two patterns. Without `closing`, it lasts until the end."""

    opening: str
    closing: str | None
    holds: Kind | ReadCalls
    skipped: tuple[str, ...] = ()
    """The patterns of markers that are dropped once this region has been read."""


@dataclass(frozen=True)
class Layout:
    """Says what a reply may be made of."""

    regions: Sequence[Region] = ()
    leading: Region | None = None
    """This one counts only at the start of the reply."""
    skipped: tuple[str, ...] = ()
    rest: Kind = Kind.CONTENT
    """What lies outside the regions."""
    calls: CallFormat | None = None


class ReplyParser:
    """Gives the same reply wherever the text is cut, by holding back what may be the start of a marker.

    White space around reasoning and calls is the template's, and is dropped. A call that cannot be read
    stays in the text.
    """

    def __init__(self, layout: Layout, options: ReplyOptions, written: str = "") -> None:
        """`written` is the start of the reply, if the prompt holds that."""
        self._layout, self._cursor = layout, Cursor()
        self._reader = CallReader(self._cursor, layout.calls, options) if layout.calls else None
        self._skipped = {*layout.skipped}
        self._pieces: list[Piece] = []
        self._call: Call | None = None
        self._spaces = ""
        """The white space that is held back, since a marker may follow."""
        self._follows_marker = self._has_content = False
        self.is_reasoning = False
        self._reading = self._reply()
        if written:
            self.push(written)
            self._spaces = ""

    def push(self, text: str) -> list[Piece]:
        """Take the next text, and return the pieces that it completes."""
        self._cursor.text += text
        next(self._reading, None)
        if self._call and self._call.has_begun:
            self._pieces += self._call.news()
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self, *, cut: bool = False) -> list[Piece]:
        """Return what was still held back. `cut` says that the reply ended before the model had finished."""
        self._cursor.has_ended, self._cursor.is_cut = True, cut
        return self.push("")

    def _reply(self) -> Reading[None]:
        cursor, layout = self._cursor, self._layout
        if layout.leading and (found := (yield from cursor.take(layout.leading.opening))):
            yield from self._region(layout.leading, found)
        regions = {region.opening: region for region in layout.regions}
        while not (cursor.has_ended and cursor.at == len(cursor.text)):
            if (
                self._reader
                and not self._has_content
                and (yield from self._reader.sees_object(after_call=False))
            ):
                yield from self._calls(layout.rest, cursor.at)
            found = yield from self._text(layout.rest, [*regions, *self._skipped])
            if found and (region := regions.get(found.re.pattern)):
                yield from self._region(region, found)

    def _region(self, region: Region, opening: Match) -> Reading[None]:
        closings = [region.closing] if region.closing else []
        if isinstance(region.holds, Kind):
            self._pass_marker()
            is_closed = yield from self._text(region.holds, closings)
            self._skipped |= {*region.skipped, *([] if is_closed else closings)}
            return
        parts: list[str] = []
        if closing := (yield from self._cursor.until(closings, parts.append)):
            self._cursor.at = closing.end()
        groups = (match.groupdict().items() for match in (opening, closing) if match)
        try:
            if not closing and self._cursor.is_cut:
                raise Unreadable
            calls = region.holds(
                "".join(parts), {name: x for own in groups for name, x in own if x is not None}
            )
        except Unreadable:
            self._say(Kind.CONTENT, self._cursor.text[opening.start() : self._cursor.at])
            return
        self._pass_marker()
        for call in calls:
            self._pieces += Call(0, name=call.name, arguments=spelt(call.arguments)).ending()

    def _text(self, kind: Kind, ends: Iterable[str]) -> Reading[Match | None]:
        """Read text and calls, and then one of the patterns. Return None if the reply ends first.

        Reasoning also ends at a call.
        """
        cursor, ends = self._cursor, [*ends]
        self.is_reasoning = kind is Kind.REASONING
        while True:
            starts = self._reader.starts(in_reasoning=self.is_reasoning) if self._reader else []
            found = yield from cursor.until(
                [*starts, *ends], partial(self._say, kind, holds=bool(starts or ends))
            )
            if found is None or found.start() == len(cursor.text):
                if not self._follows_marker:
                    self._say(kind, "", holds=False)
                return None
            if found.re.pattern not in starts:
                if found.end() == found.start():  # Such a pattern would match here for ever.
                    ends.remove(found.re.pattern)
                    continue
                cursor.at, self.is_reasoning = found.end(), False
                self._pass_marker()
                return found
            if (yield from self._calls(kind, found.end())) and kind is Kind.REASONING:
                return None

    def _calls(self, kind: Kind, body: int) -> Reading[bool]:
        """Read the calls that start here, and return whether there were any. One that is bad becomes text."""
        assert self._reader is not None
        cursor, after_call = self._cursor, False
        while True:
            start, self._call = cursor.at, (call := Call(body))
            try:
                yield from self._reader.read(call, is_first=not self._has_content, after_call=after_call)
            except Unreadable:
                self._call = None
                yield from self._give_up(call, start, Kind.CONTENT if after_call else kind)
                return after_call
            self._call, self.is_reasoning, after_call = None, False, True
            self._pieces += call.ending()
            self._pass_marker()
            yield from self._reader.skip_punctuation()
            if not (yield from self._reader.sees_object(after_call=True)):
                return True
            body = cursor.at

    def _give_up(self, call: Call, start: int, kind: Kind) -> Reading[None]:
        """Go back to the call's body, since a string that was never closed may have swallowed a good call."""
        assert self._reader is not None
        cursor = self._cursor
        cursor.at = len(cursor.text) if cursor.is_cut else call.body
        if not call.has_begun:
            self._say(kind, cursor.text[start : cursor.at])
            return
        self._pieces += call.news()
        yield from cursor.until([*self._reader.starts(in_reasoning=False), *self._reader.closings], len)
        yield from cursor.take(*self._reader.closings)
        self._pieces.append(BrokenCall(self._spaces + cursor.text[start : cursor.at]))
        self._spaces, self._follows_marker, self._has_content = "", False, True

    def _say(self, kind: Kind, text: str, *, holds: bool = True) -> None:
        text = self._spaces + text
        text = text.lstrip("\n") if self._follows_marker else text
        said = text.rstrip() if holds else text
        self._spaces = text[len(said) :]
        if said and kind is not Kind.DROPPED:
            self._pieces.append(Reasoning(said) if kind is Kind.REASONING else said)
            self._follows_marker = False
            self._has_content |= kind is Kind.CONTENT

    def _pass_marker(self) -> None:
        self._spaces, self._follows_marker = "", True
