"""The ASGI application joins each API's routes with the server's own, and keeps a record of every request."""

import logging
from collections.abc import Sequence

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipeline.server.access import ID_HEADERS, Access, Gate
from pipeline.server.anthropic.routes import anthropic_api
from pipeline.server.endpoint import Api, Core
from pipeline.server.errors import ApiError, as_api_error
from pipeline.server.metrics import ServerMetrics
from pipeline.server.openai.routes import openai_api
from pipeline.server.records import Record, request_id
from pipeline.server.retrieval.routes import retrieval_api

logger = logging.getLogger(__name__)
APIS = (openai_api, anthropic_api, retrieval_api)
"""The server's own paths, and those that it lacks, have the errors of the first."""
_PROBES = ("/health", "/metrics")


def create_app(core: Core, access: Access) -> Starlette:
    """Return the application. The docstring of what answers a path describes that path in the reference."""
    metrics = ServerMetrics(core)

    async def health(request: Request) -> Response:
        """Give 200 and the first model's `runner`, or 503 once a program's files have been overwritten.

        It demands no key. Until the programs are loaded, connections are refused.
        """
        programs = [model.program for model in core.models]
        if any(program.fault() for program in programs):  # That names a path, and this route demands no key.
            reason = "A program's files have changed. Send the server SIGUSR1, or restart it."
            return JSONResponse({"status": "failed", "reason": reason}, 503)
        return JSONResponse({"status": "ok", "runner": programs[0].runner})

    async def scrape(request: Request) -> Response:
        """Give the metrics, for Prometheus."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        record = Record.of(request.scope)
        if isinstance(error, HTTPException):
            paths = ", ".join(f"{max({*(r.methods or ())} - {'HEAD'})} {r.path_format}" for r in routes)
            message = f"{error.detail}. This server has {paths}."
            error = ApiError(message, status=error.status_code, headers=error.headers)
        return record.refusal(as_api_error(error, record.id))

    apis = [api(core) for api in APIS]
    apis.append(Api([Route("/health", health), Route("/metrics", scrape)], apis[0].error_form))
    routes = [route for api in apis for route in api.routes]
    return Starlette(
        routes=routes,
        middleware=[Middleware(Recorder, apis, metrics), Middleware(Gate, access)],
        exception_handlers={ApiError: refuse, HTTPException: refuse},
    )


class Recorder:
    """This middleware gives each request its record and its id, and logs and counts it when it has ended."""

    def __init__(self, app: ASGIApp, apis: Sequence[Api], metrics: ServerMetrics) -> None:
        self._app, self._apis, self._metrics = app, apis, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = self._record(scope)
        ids = [(name.encode(), record.id.encode()) for name in ID_HEADERS]

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status, message = message["status"], {**message, "headers": message["headers"] + ids}
            await send(message)

        try:
            await self._app({**scope, "record": record}, receive, send_with_id)
        finally:
            self._report(record)

    def _record(self, scope: Scope) -> Record:
        found = (
            (route.path_format, api)
            for api in self._apis
            for route in api.routes
            if route.matches(scope)[0] is not Match.NONE
        )
        path, api = next(found, ("other", self._apis[0]))
        given = Headers(scope=scope).get(ID_HEADERS[0], "")
        return Record(request_id(given), scope["method"], path, api.error_form)

    def _report(self, record: Record) -> None:
        record.status = record.status or 500  # Starlette answers so for an exception that nothing caught.
        if record.status == 200 and record.path in _PROBES:
            level = logging.DEBUG
        else:
            level = {4: logging.WARNING, 5: logging.ERROR}.get(record.status // 100, logging.INFO)
            self._metrics.count(record)
        logger.log(level, "request", extra={"fields": record.fields()})
