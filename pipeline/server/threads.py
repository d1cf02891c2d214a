"""Runs a request's heavy work beside the event loop, which must stay free to answer the others."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

WRITE_BYTES = 2**18
"""A response is made and sent in pieces of about this size, and other requests get their turn in between."""
T = TypeVar("T")


class Threads:
    """Large requests share one thread. That bounds their memory, and no small request waits for them."""

    def __init__(self) -> None:
        self._small, self._large = ThreadPoolExecutor(3, "prepare"), ThreadPoolExecutor(1, "prepare-large")
        self._writing = ThreadPoolExecutor(2, "write")
        self.large_turn = asyncio.Lock()
        """A large request holds this from parsing to submitting, so that parsed bodies do not pile up."""

    async def prepare(self, work: Callable[[], T], *, is_large: bool) -> T:
        return await asyncio.wrap_future((self._large if is_large else self._small).submit(work))

    async def write(self, parts: Iterator[bytes], *, is_cheap: bool = False) -> AsyncIterator[bytes]:
        """Yield the parts, joined into pieces. Cheap ones are made on the loop, to wake no thread."""
        is_full = True
        while is_full:
            piece = (
                _piece(parts) if is_cheap else await asyncio.wrap_future(self._writing.submit(_piece, parts))
            )
            yield piece
            is_full = len(piece) >= WRITE_BYTES


def _piece(parts: Iterator[bytes]) -> bytes:
    piece = bytearray()
    while len(piece) < WRITE_BYTES and (part := next(parts, None)) is not None:
        piece += part
    return bytes(piece)
