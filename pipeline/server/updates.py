"""Carries a request's tokens from the scheduler's thread to the event loop."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from time import monotonic

from starlette.requests import ClientDisconnect

from stages.lib.runtime.completion import Update

TICK_S = 0.05
"""Each write takes a core from the model, to wake the loop and the client. So a stream is written once in a
tick, and all streams share the ticks. The first token and the last never wait."""


class Updates:
    """The updates of one request's answers, in their order."""

    def __init__(self, answers: int, *, streamed: bool) -> None:
        self._loop = asyncio.get_running_loop()
        self._ready = asyncio.Event()
        self._waiting: deque[Update] = deque()
        self._unfinished, self._streamed = answers, streamed
        self._tick = -1.0
        self.is_disconnected = False
        self.first_at: float | None = None
        """The `monotonic` time of the first token."""

    def put(self, update: Update) -> None:
        """Take an update. The scheduler's thread calls this for every token."""
        now = monotonic()
        self._waiting.append(update)
        self.first_at = self.first_at or now
        if update.finish_reason or (self._streamed and now // TICK_S != self._tick):
            self._tick = now // TICK_S
            self._loop.call_soon_threadsafe(self._ready.set)

    def disconnect(self) -> None:
        """Make `batches` raise `ClientDisconnect`."""
        self.is_disconnected = True
        self._ready.set()

    async def batches(self) -> AsyncIterator[list[Update]]:
        """Yield the updates that have arrived since the last batch, until every answer has finished."""
        while self._unfinished:
            await self._ready.wait()
            self._ready.clear()
            if self.is_disconnected:
                raise ClientDisconnect
            batch = [self._waiting.popleft() for _ in range(len(self._waiting))]
            self._unfinished -= sum(update.finish_reason is not None for update in batch)
            yield batch
