"""Refuses a request before it costs anything: for its key, for its size, or because the queue is full."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from pipeline.server.errors import ApiError

BODY_TIMEOUT_S = 60


class KeyCheck:
    """This middleware demands the API key on every path but /health."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), self._key)
        if has_key or scope["path"] == "/health":
            await self._app(scope, receive, send)
        else:
            message = "The API key is missing or wrong. Send the header `Authorization: Bearer KEY`."
            await ApiError(message, status=401, code="invalid_api_key").response()(scope, receive, send)


async def read_body(request: Request, max_mb: int) -> bytes:
    """Return a request's body. One that is too large is refused by its header, or as soon as it shows."""
    message = f"The body is larger than {max_mb} MB (--max-body-mb)."
    declared, body = int(request.headers.get("content-length", 0)), bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            chunks = request.stream()
            while max(declared, len(body)) <= max_mb * 10**6:
                if not (chunk := await anext(chunks, b"")):
                    return bytes(body)
                body += chunk
    except TimeoutError:
        raise ApiError(f"The body did not arrive within {BODY_TIMEOUT_S} seconds.", status=408) from None
    raise ApiError(message, status=413, code="request_too_large")


class Queue:
    """Counts the answers that are being prepared, waiting or running. Only the event loop uses it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.answers = 0

    @contextmanager
    def holding(self, answers: int) -> Iterator[None]:
        """Count so many more answers within the block, or refuse them if there is no room."""
        if answers > self._capacity:
            raise ApiError(
                f"The request asks for {answers} answers, and this server holds {self._capacity} at once "
                "(its slots and --max-queue). Lower `n`, or send fewer prompts.",
                param="n",
            )
        if self.answers + answers > self._capacity:
            raise ApiError("The queue is full (--max-queue). Try again soon.", status=429, code="queue_full")
        self.answers += answers
        try:
            yield
        finally:
            self.answers -= answers
