"""Progress goes to stderr, as bars that come and go on a terminal, and plain lines anywhere else."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TextIO

from stages.lib.sizes import format_sizes
from stages.progress import Advance, Progress, Unit

LINE_EVERY_S = 15
BARS_AFTER_S = 0.5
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


@dataclass(eq=False)
class _Bar:
    label: str
    total: int | None
    unit: Unit
    done: int = 0
    task_id: Any = None
    """rich's name for it, once it is shown."""


class LiveProgress(PlainProgress):
    """Bars appear only once a task has lasted a moment, so a quick command never imports rich."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._bars: Any = None
        self._open: list[_Bar] = []
        self._changing = threading.RLock()

    @contextmanager
    def task(self, label: str, total: int | None = None, unit: Unit = "items") -> Iterator[Advance]:
        if unit == "bytes" and total is not None and total < SMALL:
            yield lambda amount: None
            return
        bar, timer = _Bar(_sentence(label), total, unit), threading.Timer(BARS_AFTER_S, self._show)
        with self._changing:
            self._open.append(bar)
            if self._bars:
                self._show()
            else:
                timer.start()
        try:
            yield partial(self._advance, bar)
        finally:
            timer.cancel()
            with self._changing:
                self._open.remove(bar)
                if self._bars:
                    self._bars.remove_task(bar.task_id)
                if self._bars and not self._open:
                    self._bars.stop()
                    self._bars = None

    def note(self, message: str) -> None:
        with self._changing:
            if self._bars:
                self._bars.console.print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)
            else:
                super().note(message)

    def _show(self) -> None:
        with self._changing:
            for bar in self._open:
                if bar.task_id is None:
                    self._bars = self._bars or _start_bars(self._stream)
                    bar.task_id = self._bars.add_task(bar.label, total=bar.total, count="")
                    self._advance(bar, 0)

    def _advance(self, bar: _Bar, amount: int) -> None:
        with self._changing:
            bar.done += amount
            if self._bars and bar.done and bar in self._open:
                self._bars.update(
                    bar.task_id, completed=bar.done, count=_count(bar.done, bar.total, bar.unit)
                )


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
    counts = (done, total) if total else (done,)
    return " of ".join(format_sizes(*counts) if unit == "bytes" else map(str, counts))
