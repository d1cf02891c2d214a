"""An endpoint takes a request that generates from its first byte to its last, within the server's limits."""

import traceback
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, nullcontext
from dataclasses import dataclass
from time import monotonic
from typing import Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from pipeline.server.admission import SMALL_BODY, BodyReader, Queue
from pipeline.server.bodies import GenerationBody
from pipeline.server.errors import as_api_error
from pipeline.server.exchange import Exchange, Names, event
from pipeline.server.metrics import ServerMetrics
from pipeline.server.served import ServedModel, Work
from pipeline.server.threads import Threads

CLIENT_LEFT = 499
B = TypeVar("B", bound=GenerationBody)


@dataclass(frozen=True)
class Endpoint(Generic[B]):
    """Generates. It is an ASGI application, so that one scope holds a request until its last byte."""

    model: ServedModel
    bodies: BodyReader
    queue: Queue
    metrics: ServerMetrics
    threads: Threads
    names: Names
    body_type: type[B]
    prepare: Callable[[B, ServedModel], Work]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived, status, exchange = monotonic(), 200, None
        try:
            async with AsyncExitStack() as held:
                exchange = await self._start(Request(scope, receive), held)
                await exchange.respond(receive, send)
            self.metrics.duration.observe(monotonic() - arrived)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except Exception as failure:
            error = as_api_error(failure)
            status = error.status
            traceback.clear_frames(
                failure.__traceback__
            )  # They hold the request, until a garbage collection.
            if exchange and exchange.has_begun:
                await send({"type": "http.response.body", "body": event(error.document())})
            else:
                await error.response()(scope, receive, send)
        finally:
            self.metrics.requests.labels(scope["path"], status).inc()
            if exchange:
                exchange.close()
                self.metrics.count_tokens(exchange.usage())
                if exchange.updates.first_at:
                    self.metrics.first_token.observe(exchange.updates.first_at - arrived)

    async def _start(self, request: Request, held: AsyncExitStack) -> Exchange:
        """Read, check and submit a request. Its share of the server's limits is added to `held`."""
        data = await held.enter_async_context(self.bodies.holding(request))
        is_large, prepare = len(data) > SMALL_BODY, self.threads.prepare
        unparsed = held.enter_context(ExitStack())
        unparsed.enter_context(
            self.queue.holding(1)
        )  # Until its number of answers is known, it counts as one.
        async with self.threads.large_turn if is_large else nullcontext():
            body = await prepare(lambda: self.body_type.parse(data), is_large=is_large)
            self.model.check_name(body.model)
            unparsed.close()
            held.enter_context(self.queue.holding(body.answers))
            is_large = is_large or body.images > 0  # An image is large once decoded, however small its file.
            work = await prepare(lambda: self.prepare(body, self.model), is_large=is_large)
            exchange = Exchange(self.model, self.names, body, work, self.threads)
            await prepare(lambda: exchange.start(body.prefix_scope(request.auth)), is_large=is_large)
        return exchange
