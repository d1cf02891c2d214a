"""Some APIs give one answer as a row of blocks, each of which is reasoning, text or a call."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import to_json

from pipeline.server.bodies import JsonObject
from pipeline.server.generation.answers import Answers
from pipeline.server.generation.chat import ConversationBody, prepare_chat
from pipeline.server.generation.model import LanguageModel
from pipeline.server.records import new_id
from stages.lib.runtime.completion import Update
from stages.lib.runtime.replies.pieces import Arguments, BrokenCall, CallStart, Piece, Reasoning, ToolCall

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""
    """The function that a call names."""
    id: str = field(default_factory=lambda: new_id(""))
    texts: list[str] = field(default_factory=list)
    """Its text so far, which in a call is the JSON of the arguments."""
    is_whole: bool = True
    """It is False if the answer's limit cut it off, or if it is a call that went wrong as it was streamed."""

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlockAnswer(Answers):
    """A subclass gives the whole response, and the events of each step in a stream."""

    def __init__(self, body: ConversationBody, model: LanguageModel) -> None:
        super().__init__(body, model, prepare_chat(body, model))
        (self.reader,) = self.work.readers
        self.blocks: list[Block] = []
        self._open: Block | None = None
        self._has_begun = False

    @abstractmethod
    def whole(self) -> JsonObject:
        """Return the response, once the answer has ended."""

    @abstractmethod
    def on_start(self) -> Iterator[bytes]: ...

    @abstractmethod
    def on_block_start(self, block: Block) -> Iterator[bytes]: ...

    @abstractmethod
    def on_text(self, block: Block, text: str) -> Iterator[bytes]: ...

    @abstractmethod
    def on_block_end(self, block: Block) -> Iterator[bytes]: ...

    @abstractmethod
    def on_end(self) -> Iterator[bytes]: ...

    @property
    def is_cut(self) -> bool:
        """Whether the answer, which has ended, ran into its limit."""
        return self.completions[0].finish_reason == "length"

    def document(self, updates: Sequence[Sequence[Update]]) -> Iterator[bytes]:
        for update in updates[0]:
            for _ in self._read(update):  # The events are made only as they are iterated, so none is here.
                pass
        yield to_json(self.whole())

    def events(self, update: Update) -> Iterator[bytes]:
        for events in self._read(update):
            yield from events

    def _read(self, update: Update) -> Iterator[Iterator[bytes]]:
        """Add an update to the blocks, and yield the events of each step."""
        if not self._has_begun:
            self._has_begun = True
            yield self.on_start()
        for piece in self.reader.read(update):
            yield from self._add(piece)
        if update.finish_reason:
            yield from self._end_block(is_whole=not self.is_cut)
            yield self.on_end()

    def _add(self, piece: Piece) -> Iterator[Iterator[bytes]]:
        match piece:
            case CallStart():
                yield from self._start_block("call", piece.name)
            case ToolCall() | BrokenCall():
                yield from self._end_block(is_whole=isinstance(piece, ToolCall))
            case str(text) | Reasoning(text=text) | Arguments(text=text) if text:
                kind: Kind = "text" if isinstance(piece, str) else "reasoning"
                if not isinstance(piece, Arguments) and (self._open is None or self._open.kind != kind):
                    yield from self._start_block(kind)
                self.blocks[-1].texts.append(text)
                yield self.on_text(self.blocks[-1], text)

    def _start_block(self, kind: Kind, name: str = "") -> Iterator[Iterator[bytes]]:
        yield from self._end_block()
        self._open = Block(kind, len(self.blocks), name)
        self.blocks.append(self._open)
        yield self.on_block_start(self._open)

    def _end_block(self, *, is_whole: bool = True) -> Iterator[Iterator[bytes]]:
        if block := self._open:
            self._open, block.is_whole = None, is_whole
            yield self.on_block_end(block)
