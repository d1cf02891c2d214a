"""Network calls run side by side, and given up when all of them fall silent."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self

STREAMS = 8


class Transfers:
    """A blocked call cannot be interrupted, so each runs in a daemon thread that can be left behind."""

    def __init__(self, timeout_s: float, advance: Callable[[int], None] | None = None) -> None:
        self._timeout_s = timeout_s
        self._advance = advance
        self._heard = time.monotonic()
        self._over = False

    def advance(self, amount: int) -> None:
        """Called by a job whenever it gets anywhere. It ends the job if that has been given up."""
        if self._over:
            raise InterruptedError
        self._heard = time.monotonic()
        if self._advance:
            self._advance(amount)

    def run(self, jobs: Sequence[Callable[[Self], None]]) -> None:
        """Return when all are done. Raise the first error, or TimeoutError."""
        pending, ended = iter(jobs), queue.SimpleQueue[Exception | None]()

        def work() -> None:
            try:
                for job in pending:
                    job(self)
                    self.advance(0)
                ended.put(None)
            except Exception as error:
                ended.put(error)

        running = min(STREAMS, len(jobs))
        for _ in range(running):
            threading.Thread(target=work, daemon=True).start()
        try:
            while running:
                try:
                    if error := ended.get(timeout=self._timeout_s / 10):
                        raise error
                    running -= 1
                except queue.Empty:
                    if time.monotonic() - self._heard > self._timeout_s:
                        raise TimeoutError(f"no answer for {self._timeout_s:g} s") from None
        finally:
            self._over = True
