"""Reads one of a chat's answers into reasoning, content and calls, as its tokens come."""

import json
from collections.abc import Iterator

from stages.lib.runtime.completion import Update
from stages.lib.runtime.replies.expected import ExpectedReply
from stages.lib.runtime.replies.pieces import Arguments, BrokenCall, CallStart, Piece, ToolCall


class ReplyReader:
    """A stream shows a call before it is known to be whole. Elsewhere, a broken one is content."""

    def __init__(self, reply: ExpectedReply, *, is_streamed: bool) -> None:
        self._parser, self._is_streamed = reply.parser(), is_streamed
        self.reasoning_tokens = 0
        self.has_called = False

    def read(self, update: Update) -> Iterator[Piece]:
        parser = self._parser
        was_reasoning, pieces = parser.is_reasoning, parser.push(update.text)
        self.reasoning_tokens += was_reasoning or parser.is_reasoning
        if update.finish_reason:
            pieces += parser.finish(cut=update.finish_reason != "stop")
        for piece in pieces:
            self.has_called |= isinstance(piece, ToolCall)
            if self._is_streamed:
                yield piece
            elif isinstance(piece, ToolCall):
                arguments = json.dumps(piece.arguments, ensure_ascii=False)
                yield from (CallStart(piece.name), Arguments(arguments), piece)
            elif not isinstance(piece, CallStart | Arguments):
                yield piece.text if isinstance(piece, BrokenCall) else piece
