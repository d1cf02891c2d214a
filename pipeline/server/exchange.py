"""An exchange is a request that has been checked: the work that it starts, and the response that it sends."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from time import monotonic
from typing import Generic, TypeVar

from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from pipeline.server.bodies import JsonObject
from pipeline.server.errors import ApiError
from pipeline.server.pacing import Pace
from pipeline.server.records import Times, Usage
from pipeline.server.threads import WRITE_BYTES, Threads

T = TypeVar("T")
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back.
]


class Client:
    """Whoever sent a request whose body has been read. It takes one JSON document, or server-sent events."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, threads: Threads, pace: Pace) -> None:
        self.key: str | None = scope["auth"]
        self.loop, self.pace = asyncio.get_running_loop(), pace
        self._receive, self._send, self._threads = receive, send, threads
        self.has_left = False
        self.has_begun = False
        """Whether the response's status has been sent, after which an error can only be an event."""

    @contextmanager
    def watched(self, on_leaving: Callable[[], object]) -> Iterator[None]:
        """Notice within the block if the client leaves."""

        def leave(listener: asyncio.Future[object]) -> None:
            if not listener.cancelled():
                self.has_left = True
                on_leaving()

        # The body has been read, so the next message says that the connection has closed.
        listener: asyncio.Future[object] = asyncio.ensure_future(self._receive())
        listener.add_done_callback(leave)
        try:
            yield
        finally:
            listener.cancel()

    async def send_document(self, parts: Iterator[bytes]) -> None:
        pieces = [piece async for piece in self._threads.write(parts)]
        length = b"%d" % sum(map(len, pieces))
        await self._begin([(b"content-type", b"application/json"), (b"content-length", length)])
        for piece in pieces:
            await self._write(piece)
        await self.end()

    async def send_events(self, events: Iterator[bytes], *, are_cheap: bool) -> None:
        async for piece in self._threads.write(events, is_cheap=are_cheap):
            if not self.has_begun:
                await self._begin(_STREAM_HEADERS)
            await self._write(piece)

    async def end(self, last: bytes = b"") -> None:
        await self._send({"type": "http.response.body", "body": last})

    async def _begin(self, headers: list[tuple[bytes, bytes]]) -> None:
        self.has_begun = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, piece: bytes) -> None:
        # The client has a time limit to read each write, so a long answer goes in several.
        for start in range(0, len(piece), WRITE_BYTES):
            if self.has_left:
                raise ClientDisconnect
            body = piece[start : start + WRITE_BYTES]
            await self._send({"type": "http.response.body", "body": body, "more_body": True})
            if len(body) == WRITE_BYTES:
                await asyncio.sleep(0)  # `send` gives other requests a turn only if the client is slow.


class Exchange(ABC):
    """It is made and started beside the event loop, and then responds and is closed on it."""

    def start(self, client: Client) -> None:
        """Give the program its work."""
        return

    @abstractmethod
    async def respond(self, client: Client) -> None:
        """Send the response. Raise `ClientDisconnect` if the client leaves."""

    def failure_event(self, error: ApiError) -> bytes:
        """Return what ends a stream that has begun."""
        return b""

    def close(self) -> tuple[Usage | None, Times]:
        """Cancel what work is left, and return what the request has cost the program."""
        return None, Times()


class Document(Exchange):
    """A response that is known already, since it needs no run of the program."""

    def __init__(self, document: JsonObject) -> None:
        self._document = document

    async def respond(self, client: Client) -> None:
        await client.send_document(map(to_json, [self._document]))


class Computation(Exchange, Generic[T]):
    """A response that is written from the result of one call, which the program has been given already."""

    def __init__(self, call: Future[T], write: Callable[[T], tuple[JsonObject, int]]) -> None:
        """`write` returns the response, and how many tokens the program read for it."""
        self._call, self._write, self._usage = call, write, Usage()
        self.times = Times(submitted=(now := monotonic()), started=now)

    async def respond(self, client: Client) -> None:
        # A call that has started cannot be cancelled, and its model is held until it returns.
        with client.watched(self._call.cancel):
            await asyncio.wait([ended := asyncio.wrap_future(self._call)])
            if ended.cancelled():
                raise ClientDisconnect
            self.times.first_output = monotonic()
            await client.send_document(self._document(ended.result()))

    def close(self) -> tuple[Usage, Times]:
        return self._usage, self.times

    def _document(self, result: T) -> Iterator[bytes]:
        document, tokens = self._write(result)
        self._usage = Usage(tokens)
        yield to_json(document)


def event(document: JsonObject) -> bytes:
    """Return a server-sent event."""
    return b"data: %b\n\n" % to_json(document)


def named_event(name: str, /, **fields: object) -> bytes:
    """Return a server-sent event whose name is also its document's `type`."""
    return b"event: %b\n%b" % (name.encode(), event({"type": name, **fields}))
