"""Refuses a request before it costs anything: for its body's type or size, or because the server is full."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from starlette.requests import Request

from pipeline.server.errors import ApiError
from pipeline.server.limits import Limits

SMALL_BODY = 2**16
"""A body of up to this many bytes never waits for larger ones, and is never refused because of them."""
LARGEST_BODIES = 8
"""All the bodies in memory may together be as large as this many of the largest."""


class BodyReader:
    """Reads bodies, and bounds the memory that they take together. Only the event loop uses it.

    It counts the bytes that have arrived, so a client that announces a body and sends none holds nothing.
    """

    def __init__(self, limits: Limits) -> None:
        self._largest, self._timeout_s = limits.max_body_mb * 10**6, 2 * limits.client_timeout_s
        self.held = 0
        """The bytes of the bodies whose requests have not ended."""

    @asynccontextmanager
    async def holding(self, request: Request) -> AsyncIterator[bytearray]:
        """Give a request's body, which counts until the block ends."""
        kind = request.headers.get("content-type", "application/json")
        if kind.partition(";")[0].strip().lower() != "application/json":
            message = "The body must be JSON. Send the header `Content-Type: application/json`."
            raise ApiError(message, status=415, code="unsupported_media_type")
        self._check_size(int(request.headers.get("content-length", 0)))
        body, size = bytearray(), 0
        try:
            async for chunk in self._chunks(request):
                body += chunk
                size, self.held = size + len(chunk), self.held + len(chunk)
                self._check_size(size)
                if size > SMALL_BODY and self.held > LARGEST_BODIES * self._largest:
                    message = "The server holds too many large requests (--max-body-mb). Try again soon."
                    raise ApiError(message, status=429, code="queue_full")
            yield body
        finally:
            self.held -= size
            body.clear()  # An error's traceback may refer to it until the next garbage collection.

    async def _chunks(self, request: Request) -> AsyncIterator[bytes]:
        chunks, deadline = request.stream(), asyncio.get_running_loop().time() + self._timeout_s
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    chunk = await anext(chunks, b"")
            except TimeoutError:
                message = f"The body did not arrive within {self._timeout_s} seconds (--client-timeout-s)."
                raise ApiError(message, status=408) from None
            if not chunk:
                return
            yield chunk

    def _check_size(self, size: int) -> None:
        if size > self._largest:
            message = f"The body is larger than {self._largest // 10**6} MB (--max-body-mb)."
            raise ApiError(message, status=413, code="request_too_large")


class Queue:
    """Counts the answers that are being prepared, waiting or running. Only the event loop uses it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.answers = 0

    @contextmanager
    def holding(self, answers: int) -> Iterator[None]:
        """Count so many more answers within the block, or refuse them if there is no room.

        A request counts for at most half of the queue, so that it never shuts the others out.
        """
        if answers > self.capacity:
            raise ApiError(
                f"The request asks for {answers} answers, and this server holds {self.capacity} at once "
                "(its slots and --max-queue). Lower `n`, or send fewer prompts.",
                param="n",
            )
        counted = min(answers, max(self.capacity // 2, 1))
        if self.answers + counted > self.capacity:
            raise ApiError("The queue is full (--max-queue). Try again soon.", status=429, code="queue_full")
        self.answers += counted
        try:
            yield
        finally:
            self.answers -= counted
