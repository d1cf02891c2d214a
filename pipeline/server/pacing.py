"""Decides how often streams are written.

A write wakes the event loop and the client. Where a core is idle that costs nothing, and each token leaves
as it comes. Otherwise it takes a core from the model, so the writes of all streams together are limited.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic, process_time

from stages.lib.cores import usable_cores

WRITES_PER_S = 200
LONGEST_TICK_S = 0.05
_SAMPLE_S = 0.25
"""The use of the cores is measured over so long a time."""


class Pace:
    def __init__(self) -> None:
        self._cores, self._streams, self._has_idle_core = usable_cores(), 0, True
        self._sampled = monotonic(), process_time()

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Count a stream within the block. Only the event loop may do so."""
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1

    def is_due(self, written: float, now: float) -> bool:
        """Say whether a stream that was last written at one time may be written at another.

        Time is cut into ticks that all streams share, so that the loop wakes once for them all.
        """
        since, used = self._sampled
        if now - since >= _SAMPLE_S:
            self._sampled = now, process_time()
            self._has_idle_core = (process_time() - used) / (now - since) < self._cores - 0.5
        tick_s = min(max(self._streams, 1) / WRITES_PER_S, LONGEST_TICK_S)
        return self._has_idle_core or now // tick_s != written // tick_s
