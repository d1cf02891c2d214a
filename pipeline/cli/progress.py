"""Progress goes to stderr, as bars that come and go on a terminal, and plain lines anywhere else."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from pipeline.units import format_size
from stages.progress import Advance, Progress, Unit

LINE_EVERY_S = 15
SMALL = 8 * 2**20
"""Fewer bytes than this are done before a line about them could be read."""


class PlainProgress(Progress):
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    @contextmanager
    def task(self, label: str, total: int | None = None, unit: Unit = "items") -> Iterator[Advance]:
        done, last_line = 0, time.monotonic()

        def advance(amount: int) -> None:
            nonlocal done, last_line
            done += amount
            if time.monotonic() - last_line > LINE_EVERY_S:
                last_line = time.monotonic()
                self.note(f"{_sentence(label)}: {_count(done, total, unit)}")

        if unit != "bytes" or (total or 0) >= SMALL:
            self.note(_sentence(label))
        yield advance

    def note(self, message: str) -> None:
        self._stream.write(f"{message}\n")
        self._stream.flush()


class LiveProgress(PlainProgress):
    """The bars exist only while there are tasks, so a build that has none never imports rich."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._bars: Any = None
        self._changing = threading.RLock()

    @contextmanager
    def task(self, label: str, total: int | None = None, unit: Unit = "items") -> Iterator[Advance]:
        if unit == "bytes" and total is not None and total < SMALL:
            yield lambda amount: None
            return
        with self._changing:
            bars = self._bars = self._bars or _start_bars(self._stream)
            task = bars.add_task(_sentence(label), total=total, count="")
        done = 0

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            bars.update(task, completed=done, count=_count(done, total, unit))

        try:
            yield advance
        finally:
            with self._changing:
                bars.update(task, visible=False)
                if not any(shown.visible for shown in bars.tasks):
                    bars.stop()
                    self._bars = None

    def note(self, message: str) -> None:
        with self._changing:
            if self._bars:
                self._bars.console.print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)
            else:
                super().note(message)


def _start_bars(stream: TextIO) -> Any:
    from rich import console, progress

    bars = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.TextColumn("{task.fields[count]}", markup=False),
        progress.TimeElapsedColumn(),
        console=console.Console(file=stream),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bars.start()
    return bars


def _sentence(label: str) -> str:
    return label[:1].upper() + label[1:]


def _count(done: int, total: int | None, unit: Unit) -> str:
    show = format_size if unit == "bytes" else str
    return f"{show(done)} of {show(total)}" if total else show(done)
