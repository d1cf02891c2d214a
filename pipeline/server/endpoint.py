"""An endpoint takes a request for a model from its first byte to its last, within the server's limits."""

import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import AsyncExitStack, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from pipeline.server.admission import SMALL_BODY, BodyReader, Queue
from pipeline.server.bodies import Body
from pipeline.server.errors import as_api_error
from pipeline.server.exchange import Client, Exchange
from pipeline.server.limits import Limits
from pipeline.server.models import Models
from pipeline.server.pacing import Pace
from pipeline.server.records import CLIENT_LEFT, ErrorForm, Record
from pipeline.server.threads import Threads

B = TypeVar("B", bound=Body)


@dataclass(frozen=True)
class Api:
    """The routes that write their errors in one form."""

    routes: Sequence[Route]
    error_form: ErrorForm


class Core:
    """What all endpoints share."""

    def __init__(self, models: Models, limits: Limits) -> None:
        self.models, self.bodies, self.threads, self.pace = models, BodyReader(limits), Threads(), Pace()
        self.unparsed = Queue(sum(model.queue.capacity for model in models))
        """Until its model and its number of answers are known, a request counts as one here."""

    def route(
        self, path: str, uses: Collection[str], body_type: type[B], prepare: Callable[[B, Any], Exchange]
    ) -> Route:
        """Return a route for models of these uses. `prepare` gets the body and the `ServedModel` it names."""
        body_type.model_rebuild()  # Its validator is built now, and not for the first request.
        return Route(path, Endpoint(self, uses, body_type, prepare), methods=["POST"])


@dataclass(frozen=True)
class Endpoint(Generic[B]):
    """It is an ASGI application, so that one scope holds a request until its last byte."""

    core: Core
    uses: Collection[str]
    body_type: type[B]
    prepare: Callable[[B, Any], Exchange]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record, exchange = Record.of(scope), None
        client = Client(scope, receive, send, self.core.threads, self.core.pace)
        try:
            async with AsyncExitStack() as held:
                exchange = await self._start(Request(scope, receive), client, held)
                try:
                    await exchange.respond(client)
                finally:
                    record.usage, record.times = exchange.close()
        except ClientDisconnect:
            record.status = CLIENT_LEFT
        except Exception as failure:
            error = as_api_error(failure, record.id)
            # The frames would hold the request until a garbage collection.
            traceback.clear_frames(failure.__traceback__)
            refusal = record.refusal(error)
            if exchange and client.has_begun:
                await client.end(exchange.failure_event(error))
            else:
                await refusal(scope, receive, send)

    async def _start(self, request: Request, client: Client, held: AsyncExitStack) -> Exchange:
        """Read, check and submit a request. Its model and its share of the limits are added to `held`."""
        core = self.core
        data = await held.enter_async_context(core.bodies.holding(request))

        def parse() -> tuple[B, bool]:
            body = self.body_type.parse(data)
            return body, body.is_heavy

        def start() -> Exchange:
            exchange = self.prepare(body, model)
            exchange.start(client)
            return exchange

        is_large, unparsed = len(data) > SMALL_BODY, held.enter_context(ExitStack())
        unparsed.enter_context(core.unparsed.holding(1))
        async with core.threads.large_turn if is_large else nullcontext():
            body, is_heavy = await core.threads.prepare(parse, is_large=is_large)
            unparsed.close()
            model = held.enter_context(core.models.holding(body.model, self.uses))
            Record.of(request.scope).model = body.model or model.name
            held.enter_context(model.queue.holding(body.answers))
            return await core.threads.prepare(start, is_large=is_large or is_heavy)
