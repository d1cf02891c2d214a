"""The ASGI application: its routes, and the life of a request that generates."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import monotonic
from typing import Generic, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from pipeline.server.admission import KeyCheck, Queue, read_body
from pipeline.server.bodies import Body, ChatBody, CompletionBody
from pipeline.server.chat import prepare_chat
from pipeline.server.completions import prepare_completion
from pipeline.server.errors import ApiError, as_api_error
from pipeline.server.exchange import Exchange, Names, event
from pipeline.server.metrics import Metrics
from pipeline.server.served import ServedModel, Work

CHAT = Names("chatcmpl", "chat.completion", "chat.completion.chunk")
COMPLETION = Names("cmpl", "text_completion", "text_completion")
CLIENT_LEFT = 499
PREPARING_THREADS = 4
"""So many requests are tokenized at once, which also bounds the memory of their decoded images."""
B = TypeVar("B", bound=Body)


def create_app(model: ServedModel, api_key: str | None = None) -> Starlette:
    queue = Queue(model.program.slots + model.limits.max_queue)
    metrics = Metrics(model.program, queue)
    shared = model, queue, metrics, ThreadPoolExecutor(PREPARING_THREADS, "prepare")

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [model.description()]})

    async def one_model(request: Request) -> Response:
        model.check_name(request.path_params["name"])
        return JSONResponse(model.description())

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok", "runner": model.program.runner})

    async def scrape(request: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        return as_api_error(error).response()

    routes = [
        Route("/v1/chat/completions", Endpoint(*shared, CHAT, ChatBody, prepare_chat), methods=["POST"]),
        Route(
            "/v1/completions",
            Endpoint(*shared, COMPLETION, CompletionBody, prepare_completion),
            methods=["POST"],
        ),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", one_model),
        Route("/health", health),
        Route("/metrics", scrape),
    ]
    return Starlette(
        routes=routes,
        middleware=[] if api_key is None else [Middleware(KeyCheck, api_key)],
        exception_handlers={ApiError: refuse, HTTPException: refuse},
    )


@dataclass(frozen=True)
class Endpoint(Generic[B]):
    """Generates. It is an ASGI application, so that one scope holds a request until its last byte."""

    model: ServedModel
    queue: Queue
    metrics: Metrics
    threads: ThreadPoolExecutor
    names: Names
    body_type: type[B]
    prepare: Callable[[B, ServedModel], Work]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived, status, exchange = monotonic(), 200, None
        try:
            with self.queue.holding(1):  # So the queue also bounds the bodies that are in memory.
                data = await read_body(Request(scope, receive), self.model.limits.max_body_mb)
            body = self.body_type.parse(data)
            self.model.check_name(body.model)
            with self.queue.holding(body.answers):
                work = await asyncio.wrap_future(self.threads.submit(self.prepare, body, self.model))
                exchange = Exchange(self.model, self.names, body, work)
                await exchange.respond(scope, receive, send)
            self.metrics.duration.observe(monotonic() - arrived)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except Exception as failure:
            error = as_api_error(failure)
            status = error.status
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
