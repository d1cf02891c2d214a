"""The loop of `chat` reads a message from stdin, and streams its answer to stdout."""

import argparse
import importlib
import json
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

from pipeline.cli.console import Console
from pipeline.cli.prompting import DIALOGUE_HELP, template_keywords
from pipeline.engine.atomic import replace_file
from stages.errors import InputError
from stages.lib.runtime.program import Program
from stages.lib.runtime.prompts import listed
from stages.lib.runtime.replies.expected import ExpectedReply
from stages.lib.runtime.replies.pieces import (
    Arguments,
    BrokenCall,
    CallStart,
    Piece,
    Reasoning,
    ToolCall,
    assistant_message,
)
from stages.lib.runtime.replies.schemas import member
from stages.lib.runtime.text.conversation import Conversation, Video, media_part
from stages.lib.runtime.vision.images import read_image
from stages.lib.runtime.vision.videos import measure_video


class _Stopped(KeyboardInterrupt):
    """Ctrl-C was pressed during an answer."""


class Dialogue:
    """Holds one conversation. A turn that fails is dropped at a terminal, and elsewhere is the last."""

    def __init__(self, arguments: argparse.Namespace, decoding: dict[str, Any], console: Console) -> None:
        self._decoding, self._console = decoding, console
        self._is_terminal = sys.stdin.isatty()
        self._images: list[Path | Video] = [*arguments.image, *map(Video, arguments.video)]
        """The images and videos that wait for the next message."""
        (start,) = listed(
            arguments.messages or {"role": "user", "content": ""}, **template_keywords(arguments)
        )
        assert isinstance(start, Conversation)
        self._start = start
        self.messages = list(start.messages if arguments.messages else start.messages[:-1])
        self.notes: list[str] = []

    def run(self, program: Program) -> int:
        """Answer until the input ends, and return the exit status."""
        if self._is_terminal:
            with suppress(ImportError):  # With this module, `input` has line editing and a history.
                importlib.import_module("readline")
        if self.messages and self.messages[-1]["role"] in ("user", "tool"):
            self._answer(program, [])
        while (line := self._read()) is not None and line.strip() not in ("/exit", "/quit"):
            try:
                self._obey(program, line)
            except InputError as error:
                self._console.error(str(error))
                if not self._is_terminal:
                    return 2
        return 0

    def note(self, notes: Sequence[str]) -> None:
        """Show the notes that have not been shown yet."""
        for note in notes:
            if note not in self.notes:
                self.notes.append(note)
                self._console.aside(f"Note: {note}")

    def _read(self) -> str | None:
        """Return the next message, or None at the end of the input."""
        lines: list[str] = []
        try:
            while (line := input(("... " if lines else "> ") * self._is_terminal)).endswith("\\"):
                lines.append(line[:-1])
        except EOFError:
            return "\n".join(lines) or None
        except UnicodeDecodeError as error:
            raise InputError("The input has bytes that are not text. Give it in UTF-8.") from error
        return "\n".join([*lines, line.removesuffix("\r")])

    def _obey(self, program: Program, line: str) -> None:
        match line.strip().split(maxsplit=1):
            case []:
                pass
            case ["/help"] | ["/image" | "/video" | "/tool" | "/save"]:
                self._console.aside(DIALOGUE_HELP)
            case ["/clear"]:
                self.messages = [message for message in self.messages[:1] if message["role"] == "system"]
                self._images = []
            case ["/image", name]:
                read_image(path := _path(name))
                self._images.append(path)
            case ["/video", name]:
                measure_video(path := _path(name))
                self._images.append(Video(path))
            case ["/save", name]:
                self._save(_path(name))
            case ["/tool", result]:
                self._take_result(program, result)
            case _:
                images, self._images = [*map(media_part, self._images)], []
                self._answer(program, [{"role": "user", "content": [*images, line] if images else line}])

    def _take_result(self, program: Program, result: str) -> None:
        """Results are for the last answer's calls, in their order. The model goes on once it has them all."""
        given = [*takewhile(lambda message: message["role"] == "tool", reversed(self.messages))]
        asking = self.messages[-len(given) - 1] if len(self.messages) > len(given) else {}
        waiting = (asking.get("tool_calls") or [])[len(given) :]
        call_id = member(waiting[0]).get("id") if waiting else None
        message = {"role": "tool", "content": result} | ({"tool_call_id": call_id} if call_id else {})
        if len(waiting) > 1:
            self.messages.append(message)
            self._console.aside("Give the result of the next call with /tool.")
        else:
            self._answer(program, [message])

    def _answer(self, program: Program, new: list[dict[str, Any]]) -> None:
        """The whole conversation is sent each time, and the program computes only what is new."""
        asked = Conversation([*self.messages, *new], self._start.tools, self._start.template_arguments)
        parser = ExpectedReply(program.codec, asked, program.codec.render(asked)).parser()
        pieces: list[Piece] = []

        def show(new: list[Piece]) -> None:
            for piece in new:
                if not isinstance(piece, CallStart | Arguments):
                    pieces.append(piece)
                    self._show(piece, pieces[-2] if len(pieces) > 1 else None)

        notes: Sequence[str] = ()
        is_cut = True
        with suppress(_Stopped), self._stoppable():
            generation = program.generate(
                asked, on_text=lambda _, text: show(parser.push(text)), **self._decoding
            )
            output, notes = generation.outputs[0], generation.notes
            is_cut = output.finish_reason != "stop"
            if output.prompt_tokens + len(output.token_ids) >= program.ctx_len:
                notes = [
                    *notes,
                    f"The conversation has filled ctx_len, {program.ctx_len}. /clear starts again.",
                ]
        show(parser.finish(cut=is_cut))
        self._console.say()
        self.note(notes)
        self.messages = [*asked.messages, assistant_message(pieces, f"call_{len(asked.messages)}_")]

    def _show(self, piece: Piece, last: Piece | None) -> None:
        """Reasoning goes to stderr, and each call gets a line of its own."""
        if isinstance(piece, Reasoning):
            self._console.aside(piece.text, end="")
            return
        if isinstance(last, Reasoning):
            self._console.aside("\n")
        elif last and ToolCall in (type(piece), type(last)):
            self._console.say()
        match piece:
            case ToolCall(name, arguments):
                self._console.say(f"{name}({json.dumps(arguments, ensure_ascii=False)})", end="")
            case str(text) | BrokenCall(text):
                self._console.say(text, end="")

    @contextmanager
    def _stoppable(self) -> Iterator[None]:
        """At a terminal, Ctrl-C stops only the answer. Other signals still end the command."""

        def stop(*_: object) -> NoReturn:
            raise _Stopped

        usual = signal.signal(signal.SIGINT, stop) if self._is_terminal else None
        try:
            yield
        finally:
            if usual is not None:
                signal.signal(signal.SIGINT, usual)

    def _save(self, path: Path) -> None:
        document = {"messages": self.messages, "tools": self._start.tools}
        try:
            replace_file(path, json.dumps(document, indent=1, ensure_ascii=False, default=str).encode())
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Give another path.") from error
        self._console.aside(f"Wrote {path}")


def _path(name: str) -> Path:
    """A terminal puts quotes around the name of a file that is dropped on it."""
    return Path(name.strip("'\"")).expanduser().absolute()
