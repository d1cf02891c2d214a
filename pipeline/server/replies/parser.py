"""Splits a model's reply into reasoning, content and tool calls, as its text arrives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from pipeline.server.replies.tool_calls import CALL_END, CALL_START, ToolCall

THINK_START, THINK_END = "<think>", "</think>"


class Thinking(Enum):
    """Says whether a reply begins with reasoning."""

    NEVER = auto()
    OPTIONAL = auto()
    """The model may write `<think>` itself, as Qwen3 does."""
    BEGUN = auto()
    """The prompt ends with `<think>`, as Qwen3.5's does."""

    @classmethod
    def after(cls, prompt: str, template: str) -> "Thinking":
        """Return what follows a prompt that this chat template wrote."""
        if prompt.rstrip().endswith(THINK_START):
            return cls.BEGUN
        return (
            cls.OPTIONAL if THINK_END in template and not prompt.rstrip().endswith(THINK_END) else cls.NEVER
        )


@dataclass(frozen=True)
class Reasoning:
    text: str


Piece = Reasoning | str | ToolCall
"""A plain string is content."""


class ReplyParser:
    """Gives the same pieces wherever the text is cut, by holding back what may be the start of a marker.

    White space around reasoning and calls is the template's, and is dropped. A call that cannot be read
    stays in the content.
    """

    def __init__(self, thinking: Thinking, parse_call: Callable[[str], ToolCall | None] | None) -> None:
        """Without `parse_call`, the reply has no tool calls."""
        self._parse_call = parse_call
        starts = {
            Thinking.NEVER: self._content,
            Thinking.OPTIONAL: self._opening,
            Thinking.BEGUN: self._reasoning,
        }
        self._state: Callable[[], Piece | None] = starts[thinking]
        self._held = ""
        self._follows_marker = thinking is Thinking.BEGUN
        self._searched = 0
        """No call ends before this offset in the held text."""

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._reasoning

    def push(self, text: str) -> Iterator[Piece]:
        """Take the next text, and yield the pieces that it completes."""
        self._held += text
        state = None
        while state != self._state:
            if self._follows_marker:
                self._held = self._held.lstrip("\n")
                self._follows_marker = not self._held
            state = self._state
            if piece := state():
                yield piece

    def finish(self) -> Iterator[Piece]:
        """Yield what was still held back when the reply ended."""
        if self._held:
            yield Reasoning(self._held) if self.is_reasoning else self._held

    def _opening(self) -> None:
        text = self._held.lstrip()
        if text.startswith(THINK_START):
            self._enter(self._reasoning, text.removeprefix(THINK_START))
        elif not THINK_START.startswith(text):
            self._state = self._content

    def _reasoning(self) -> Reasoning | None:
        text, marker, rest = self._held.partition(THINK_END)
        if marker:
            self._enter(self._content, rest)
        text = text.rstrip("\n") if marker else self._release(THINK_END)
        return Reasoning(text) if text else None

    def _content(self) -> str:
        if self._parse_call is None:
            text, self._held = self._held, ""
            return text
        if CALL_START not in self._held:
            return self._release(CALL_START)
        text = self._held.partition(CALL_START)[0].rstrip("\n")
        self._state, self._held, self._searched = self._call, self._held[len(text) :], 0
        return text

    def _call(self) -> ToolCall | None:
        assert self._parse_call is not None
        # An argument may itself hold the marker, so the call ends at the first one that makes it whole.
        while (end := self._held.find(CALL_END, self._searched)) >= 0:
            self._searched = end + len(CALL_END)
            if call := self._parse_call(self._held[:end].partition(CALL_START)[2]):
                self._enter(self._content, self._held[self._searched :])
                return call
        return None

    def _enter(self, state: Callable[[], Piece | None], rest: str) -> None:
        self._state, self._held, self._follows_marker = state, rest, True

    def _release(self, marker: str) -> str:
        """Return the held text, but for an ending that may be line breaks and the start of a marker."""
        start = self._held.rfind("<")
        safe = self._held[:start] if start >= 0 and marker.startswith(self._held[start:]) else self._held
        text = safe.rstrip("\n")
        self._held = self._held[len(text) :]
        return text
