"""Network calls run side by side, and are given up when all of them fall silent."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self

STREAMS = 8
MAX_PROBES = 100
"""A transfer that shows no progress for this many time limits is given up even if its server answers."""


class Transfers:
    """A blocked call cannot be interrupted, so each runs in a daemon thread that can be left behind.

    `probe` asks the server something small. It is for calls that show no progress until they end, as the
    upload of a block does: while the server answers, they are taken to be slow and not dead.
    """

    def __init__(
        self,
        timeout_s: float,
        advance: Callable[[int], None] | None = None,
        probe: Callable[[], object] | None = None,
    ) -> None:
        self._timeout_s = timeout_s
        self._advance = advance
        self._probe = probe
        self._heard = time.monotonic()
        self._probes = 0
        self._over = False

    def advance(self, amount: int) -> None:
        """A call says with this that it has got somewhere. It ends the call if that has been given up."""
        if self._over:
            raise InterruptedError
        self._heard, self._probes = time.monotonic(), 0
        if self._advance:
            self._advance(amount)

    def run(self, calls: Sequence[Callable[[Self], None]]) -> None:
        """Return when all are done. Raise the first error, or `TimeoutError`."""
        pending, ended = iter(calls), queue.SimpleQueue[Exception | None]()

        def work() -> None:
            try:
                for call in pending:
                    call(self)
                    self.advance(0)
                ended.put(None)
            except Exception as error:
                ended.put(error)

        threads = [threading.Thread(target=work, daemon=True) for _ in range(min(STREAMS, len(calls)))]
        for thread in threads:
            thread.start()
        try:
            for _ in threads:
                if error := self._next_ending(ended):
                    self._over = True
                    deadline = time.monotonic() + self._timeout_s
                    for thread in threads:  # Each removes what it has half written.
                        thread.join(max(0, deadline - time.monotonic()))
                    raise error
        finally:
            self._over = True

    def _next_ending(self, ended: queue.SimpleQueue[Exception | None]) -> Exception | None:
        while True:
            try:
                return ended.get(timeout=self._timeout_s / 10)
            except queue.Empty:
                if time.monotonic() - self._heard > self._timeout_s:
                    self._ask_for_a_sign()

    def _ask_for_a_sign(self) -> None:
        if (probe := self._probe) is None or self._probes == MAX_PROBES:
            raise TimeoutError(f"no answer for {self._timeout_s * (self._probes + 1):g} s") from None

        def ask(_: Transfers) -> None:
            probe()

        Transfers(self._timeout_s).run([ask])
        self._heard, self._probes = time.monotonic(), self._probes + 1
