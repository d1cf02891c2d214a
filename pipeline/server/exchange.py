"""Runs one request from the scheduler to the client, whole or as server-sent events."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pipeline.server.bodies import Body, JsonObject
from pipeline.server.errors import ApiError
from pipeline.server.served import ServedModel, Work
from pipeline.server.updates import Updates
from stages.lib.runtime.completion import Update

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back.
]


@dataclass(frozen=True)
class Names:
    """What an endpoint calls its responses."""

    id_prefix: str
    whole: str
    chunk: str


class Exchange:
    """A request whose answers are being generated. They start when it is made, and `close` cancels them."""

    def __init__(self, model: ServedModel, names: Names, body: Body, work: Work) -> None:
        self._body, self._work = body, work
        self._heading = {
            "id": f"{names.id_prefix}-{secrets.token_hex(12)}",
            "object": names.chunk if body.stream else names.whole,
            "created": int(time.time()),
            "model": model.name,
        }
        self.updates = Updates(len(work.choices), streamed=body.stream)
        self.has_begun = False
        """Whether the response's status has been sent, after which an error can only be an event."""
        prompts = [prompt for prompt in work.prompts for _ in range(body.n)]
        self._completions = model.program.submit(
            prompts, work.decoding, self.updates.put, work.constraints, work.streams
        )

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the answers. Raise `ClientDisconnect` as soon as the client leaves."""
        # The body has been read, so the next message says that the connection has closed.
        listener = asyncio.ensure_future(receive())
        listener.add_done_callback(lambda _: self.updates.disconnect())
        try:
            if self._body.stream:
                await self._stream(send)
            else:
                await Response(await self._whole(), media_type="application/json")(scope, receive, send)
        finally:
            listener.cancel()

    def close(self) -> None:
        for completion in self._completions:
            completion.cancel()

    def usage(self) -> JsonObject:
        """Return the counts of tokens so far. A prompt counts once, however many answers it has."""
        prompt = sum(map(len, self._work.prompts))
        new = sum(len(completion.token_ids) for completion in self._completions)
        cached = sum(completion.cached_tokens for completion in self._completions[:: self._body.n])
        reasoning = sum(choice.reasoning_tokens for choice in self._work.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }

    async def _batches(self) -> AsyncIterator[list[Update]]:
        async for batch in self.updates.batches():
            for update in batch:
                if update.finish_reason in ("error", "cancelled"):
                    raise self._completions[update.index].error or ApiError("The program closed.", status=500)
            yield batch

    async def _whole(self) -> bytes:
        updates: list[list[Update]] = [[] for _ in self._completions]
        async for batch in self._batches():
            for update in batch:
                updates[update.index].append(update)
        answers = zip(self._work.choices, updates, self._completions, strict=True)
        choices = [choice.whole(own, completion) for choice, own, completion in answers]
        return to_json(self._heading | {"choices": choices, "usage": self.usage()})

    async def _stream(self, send: Send) -> None:
        with_usage = self._body.stream_options.include_usage
        heading = self._heading | ({"usage": None} if with_usage else {})
        async for batch in self._batches():
            events = [
                event(heading | {"choices": [chunk]})
                for update in batch
                for chunk in self._work.choices[update.index].chunks(update, self._completions[update.index])
            ]
            if not self.has_begun:
                self.has_begun = True
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await send({"type": "http.response.body", "body": b"".join(events), "more_body": True})
        usage = event(heading | {"choices": [], "usage": self.usage()}) if with_usage else b""
        await send({"type": "http.response.body", "body": usage + b"data: [DONE]\n\n"})


def event(document: JsonObject) -> bytes:
    """Return a server-sent event."""
    return b"data: %b\n\n" % to_json(document)
