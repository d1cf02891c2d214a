"""Runs a request's answers from the scheduler to the client, whole or streamed."""

import asyncio
from abc import abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from time import monotonic

from starlette.requests import ClientDisconnect

from pipeline.server.errors import ApiError
from pipeline.server.exchange import Client, Exchange
from pipeline.server.generation.bodies import GenerationBody, prefix_scope
from pipeline.server.generation.model import LanguageModel
from pipeline.server.generation.replies import ReplyReader
from pipeline.server.records import Times, Usage
from stages.lib.runtime.completion import Completion, Update
from stages.lib.runtime.sampling.decoding import Decoding
from stages.lib.runtime.sampling.sampler import Constraint
from stages.lib.runtime.spans import Span
from stages.lib.runtime.text.stream import TextStream


@dataclass(frozen=True)
class Work:
    """A request that has been checked and tokenized. It has `n` answers in a row for each prompt."""

    prompts: Sequence[Span]
    decoding: Decoding
    streams: Sequence[TextStream]
    constraints: Sequence[Constraint] | None = None
    readers: Sequence[ReplyReader] = ()
    """In a chat, each answer has one."""
    has_tools: bool = False


class Updates:
    """Takes the updates of one request's answers from the scheduler's thread to the event loop."""

    def __init__(self, client: Client, times: Times, answers: int, *, is_streamed: bool) -> None:
        self._client, self._times = client, times
        self._unfinished, self._is_streamed = answers, is_streamed
        self._waiting: deque[Update] = deque()
        self._written = 0.0
        self.ready = asyncio.Event()

    def put(self, update: Update) -> None:
        """Take an update. The first and the last never wait to be written."""
        self._times.last_token = now = monotonic()
        self._times.first_output = self._times.first_output or now
        self._waiting.append(update)
        if update.finish_reason or (self._is_streamed and self._client.pace.is_due(self._written, now)):
            self._written = now
            self._client.loop.call_soon_threadsafe(self.ready.set)

    async def batches(self) -> AsyncIterator[list[Update]]:
        """Yield the updates that have arrived since the last batch, until every answer has finished."""
        while self._unfinished:
            await self.ready.wait()
            self.ready.clear()
            if self._client.has_left:
                raise ClientDisconnect
            if batch := [self._waiting.popleft() for _ in range(len(self._waiting))]:
                self._unfinished -= sum(update.finish_reason is not None for update in batch)
                yield batch


class Answers(Exchange):
    """The answers to one request. An API's subclass says how they are written."""

    def __init__(self, body: GenerationBody, model: LanguageModel, work: Work) -> None:
        self.model, self.work = model, work
        # The body itself is not kept, since it may be large once it is parsed.
        self.name = body.model or model.name
        self._n, self._is_streamed, self._scope_fields = body.n, body.stream, body.scope_fields
        self._times = Times()
        self.completions: list[Completion] = []

    @abstractmethod
    def document(self, updates: Sequence[Sequence[Update]]) -> Iterator[bytes]:
        """Yield the JSON of the response that is not streamed, given each answer's updates."""

    @abstractmethod
    def events(self, update: Update) -> Iterator[bytes]:
        """Yield what a stream says of the next update."""

    def last_events(self) -> bytes:
        """Return what a stream says after its last answer."""
        return b""

    def start(self, client: Client) -> None:
        program, work = self.model.program, self.work
        keyed = [prompt.with_keys() for prompt in work.prompts]  # So an image is not hashed for each answer.
        prompts = [prompt for prompt in keyed for _ in range(self._n)]
        scoped = replace(work.decoding, prefix_scope=prefix_scope(client.key, self._scope_fields))
        decodings = [
            replace(scoped, max_new_tokens=min(scoped.max_new_tokens or 0, program.ctx_len - len(prompt)))
            for prompt in prompts
        ]
        self._updates = Updates(client, self._times, len(prompts), is_streamed=self._is_streamed)
        self._times.submitted = monotonic()
        self.completions = program.submit(
            prompts, decodings, self._updates.put, work.constraints, work.streams
        )

    async def respond(self, client: Client) -> None:
        with client.watched(self._updates.ready.set):
            await (self._stream(client) if self._is_streamed else self._whole(client))

    def close(self) -> tuple[Usage, Times]:
        starts = (completion.started_at for completion in self.completions)
        cost = self.usage(), replace(self._times, started=min(filter(None, starts), default=None))
        for completion in self.completions:
            completion.cancel()
        return cost

    def usage(self) -> Usage:
        """Return the counts of tokens so far."""
        return Usage(
            prompt=sum(map(len, self.work.prompts)),
            cached=sum(completion.cached_tokens for completion in self.completions[:: self._n]),
            generated=sum(len(completion.token_ids) for completion in self.completions),
            reasoning=sum(reader.reasoning_tokens for reader in self.work.readers),
            draft=sum(completion.draft_tokens for completion in self.completions),
            accepted=sum(completion.accepted_tokens for completion in self.completions),
        )

    async def _batches(self) -> AsyncIterator[list[Update]]:
        async for batch in self._updates.batches():
            for update in batch:
                if update.finish_reason in ("error", "cancelled"):
                    raise self.completions[update.index].error or ApiError("The program closed.", status=500)
            yield batch

    async def _whole(self, client: Client) -> None:
        updates: list[list[Update]] = [[] for _ in self.completions]
        async for batch in self._batches():
            for update in batch:
                updates[update.index].append(update)
        await client.send_document(self.document(updates))

    async def _stream(self, client: Client) -> None:
        are_cheap = self.work.decoding.logprobs is None and not self.work.has_tools
        with client.pace.streaming():
            async for batch in self._batches():
                await client.send_events(chain.from_iterable(map(self.events, batch)), are_cheap=are_cheap)
        await client.end(self.last_events())
