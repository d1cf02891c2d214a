"""Bounds the time and the memory that one connection can take, which uvicorn leaves to a proxy."""

import asyncio
import resource
from time import monotonic
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES, MAX_HEADERS = 2**16, 128
"""A request's head is its first line and its headers. These limits hold for its trailers too."""
_PIECE = 2**14
"""The parser is given this many bytes at a time, so that it cannot get far past a limit."""
_SPARE_CONNECTIONS = 1000
_OTHER_FILES = 128


def most_connections(requests: int) -> int:
    """Return how many connections may be open, on a server that takes so many requests at once."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = requests + _SPARE_CONNECTIONS
    return wanted if files == resource.RLIM_INFINITY else min(wanted, max(files - _OTHER_FILES, files // 2))


class Connection(HttpToolsProtocol):
    """A connection that is closed when its client keeps it waiting, to send a head or to read a response."""

    def __init__(self, *, timeout_s: float, requests: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._timeout_s, self._most = timeout_s, most_connections(requests)
        self._head_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._heard_at = monotonic()
        """The loop's own clock counts whole milliseconds, which would leave quick clients tied."""
        self._head_bytes = 0
        self._is_pipelined = self._is_last = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Any byte that the system does not take now starts the timer. Closing would wait for it for ever.
        transport.set_write_buffer_limits(0)
        self._expect_head(self._timeout_s)
        if len(self.connections) > self._most:
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._head_timer)
        _cancel(self._write_timer)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._heard_at = monotonic()
        for start in range(0, len(data), _PIECE):
            if self._is_pipelined or self.transport.is_closing():
                return
            piece = data[start : start + _PIECE]
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes > MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS:
                self.send_400_response(
                    f"A request may have {MAX_HEADERS} headers, of {MAX_HEAD_BYTES} bytes."
                )

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self._is_answering:
            # uvicorn would queue any number of these. HTTP lets us close instead, and the client asks again.
            self._is_pipelined, self.cycle.keep_alive = True, False
        else:
            self._expect_head(self._timeout_s)

    def on_headers_complete(self) -> None:
        if not self._is_pipelined:
            _cancel(self._head_timer)
            super().on_headers_complete()
            # Closing on a client that is still sending would reset it, before it has read why it is refused.
            self._is_last, self.cycle.keep_alive = not self.cycle.keep_alive, True

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if not self._is_pipelined:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if self._is_pipelined:
            return
        super().on_message_complete()
        if self._is_last:
            self.cycle.keep_alive = False
            if self.cycle.response_complete:
                self.transport.close()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self.transport.is_closing():
            # Any byte stops uvicorn's own timer, even a blank line or the rest of a body that was refused.
            self._expect_head(self.timeout_keep_alive)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(self._timeout_s, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._write_timer)

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _expect_head(self, within_s: float) -> None:
        _cancel(self._head_timer)
        self._head_timer = self.loop.call_later(within_s, self.transport.close)

    def _make_room(self) -> None:
        """Of the connections that owe us a request or a body, drop the tenth that has been silent longest.

        Dropping only one would mean a search for every new connection of a flood.
        """
        owing = [
            each
            for each in self.connections
            if isinstance(each, Connection) and (not each._is_answering or each.cycle.more_body)
        ]
        for silent in sorted(owing, key=lambda each: each._heard_at)[: len(owing) // 10 + 1]:
            self.connections.discard(silent)
            silent.transport.abort()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
