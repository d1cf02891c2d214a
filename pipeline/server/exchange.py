"""Runs one request from the scheduler to the client, whole or as server-sent events."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, replace
from time import monotonic

from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

from pipeline.server.bodies import GenerationBody, JsonObject
from pipeline.server.errors import ApiError
from pipeline.server.served import ServedModel, Work
from pipeline.server.threads import WRITE_BYTES, Threads
from stages.lib.runtime.completion import Completion, Update

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back.
]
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


@dataclass(frozen=True)
class Names:
    """What an endpoint calls its responses."""

    id_prefix: str
    whole: str
    chunk: str


class Exchange:
    """A request from `start`, which gives its answers to the scheduler, to `close`, which cancels them."""

    def __init__(
        self, model: ServedModel, names: Names, body: GenerationBody, work: Work, threads: Threads
    ) -> None:
        self._program, self._work, self._threads = model.program, work, threads
        # The body itself is not kept, since it may be large.
        self._n, self._is_plain = body.n, body.has_plain_answers
        self._is_streamed, self._with_usage = body.stream, body.stream_options.include_usage
        self._heading = {
            "id": f"{names.id_prefix}-{secrets.token_hex(12)}",
            "object": names.chunk if body.stream else names.whole,
            "created": int(time.time()),
            "model": model.name,
        }
        self.updates = Updates(len(work.choices), streamed=body.stream)
        self.has_begun = False
        """Whether the response's status has been sent, after which an error can only be an event."""
        self._completions: list[Completion] = []

    def start(self, prefix_scope: str) -> None:
        """Submit the answers. That takes time for each, so it is no work for the event loop."""
        work = self._work
        keyed = [
            prompt.with_keys() for prompt in work.prompts
        ]  # Images are hashed once, not for each answer.
        prompts = [prompt for prompt in keyed for _ in range(self._n)]
        decoding = replace(work.decoding, prefix_scope=prefix_scope)
        self._completions = self._program.submit(
            prompts, decoding, self.updates.put, work.constraints, work.streams
        )

    async def respond(self, receive: Receive, send: Send) -> None:
        """Send the answers. Raise `ClientDisconnect` as soon as the client leaves."""
        # The body has been read, so the next message says that the connection has closed.
        listener = asyncio.ensure_future(receive())
        listener.add_done_callback(lambda _: self.updates.disconnect())
        try:
            await (self._stream(send) if self._is_streamed else self._whole(send))
        finally:
            listener.cancel()

    def close(self) -> None:
        for completion in self._completions:
            completion.cancel()

    def usage(self) -> JsonObject:
        """Return the counts of tokens so far. A prompt counts once, however many answers it has."""
        prompt = sum(map(len, self._work.prompts))
        new = sum(len(completion.token_ids) for completion in self._completions)
        cached = sum(completion.cached_tokens for completion in self._completions[:: self._n])
        reasoning = sum(choice.reasoning_tokens for choice in self._work.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "reasoning_tokens": reasoning,
                "draft_tokens": sum(completion.draft_tokens for completion in self._completions),
                "accepted_tokens": sum(completion.accepted_tokens for completion in self._completions),
            },
        }

    async def _batches(self) -> AsyncIterator[list[Update]]:
        async for batch in self.updates.batches():
            for update in batch:
                if update.finish_reason in ("error", "cancelled"):
                    raise self._completions[update.index].error or ApiError("The program closed.", status=500)
            yield batch

    async def _whole(self, send: Send) -> None:
        updates: list[list[Update]] = [[] for _ in self._completions]
        async for batch in self._batches():
            for update in batch:
                updates[update.index].append(update)
        pieces = [piece async for piece in self._threads.write(self._document(updates))]
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, pieces)))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for piece in pieces:
            await self._send(send, piece)
        await send({"type": "http.response.body"})

    def _document(self, updates: Sequence[Sequence[Update]]) -> Iterator[bytes]:
        """Yield the whole response's JSON an answer at a time, since answers are far larger as objects."""
        yield to_json(self._heading).removesuffix(b"}") + b',"choices":['
        for choice, own, completion in zip(self._work.choices, updates, self._completions, strict=True):
            yield (b"," if completion.index else b"") + to_json(choice.whole(own, completion))
        yield b'],"usage":%b}' % to_json(self.usage())

    async def _stream(self, send: Send) -> None:
        heading = self._heading | ({"usage": None} if self._with_usage else {})
        async for batch in self._batches():
            events = (
                event(heading | {"choices": [chunk]})
                for update in batch
                for chunk in self._work.choices[update.index].chunks(update, self._completions[update.index])
            )
            async for piece in self._threads.write(events, is_cheap=self._is_plain):
                if not self.has_begun:
                    self.has_begun = True
                    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                await self._send(send, piece)
        usage = event(heading | {"choices": [], "usage": self.usage()}) if self._with_usage else b""
        await send({"type": "http.response.body", "body": usage + b"data: [DONE]\n\n"})

    async def _send(self, send: Send, piece: bytes) -> None:
        # The client has a time limit to read each write, so a long answer goes in several.
        for start in range(0, len(piece), WRITE_BYTES):
            if self.updates.is_disconnected:
                raise ClientDisconnect
            body = piece[start : start + WRITE_BYTES]
            await send({"type": "http.response.body", "body": body, "more_body": True})
            if len(body) == WRITE_BYTES:
                await asyncio.sleep(0)  # `send` gives other requests a turn only if the client is slow.


def event(document: JsonObject) -> bytes:
    """Return a server-sent event."""
    return b"data: %b\n\n" % to_json(document)
