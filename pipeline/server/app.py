"""The ASGI application joins each API's routes with the server's own."""

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from pipeline.server.access import Access, Gate
from pipeline.server.admission import BodyReader, Queue
from pipeline.server.errors import ApiError, as_api_error
from pipeline.server.metrics import ServerMetrics
from pipeline.server.openai.routes import openai_routes
from pipeline.server.served import ServedModel
from pipeline.server.threads import Threads


def create_app(model: ServedModel, access: Access) -> Starlette:
    bodies, queue = BodyReader(model.limits), Queue(model.capacity)
    metrics = ServerMetrics(model.program, queue, bodies)

    async def health(request: Request) -> Response:
        if model.program.fault():  # That names a path, and this route demands no key.
            reason = "The program's files have changed. Restart the server."
            return JSONResponse({"status": "failed", "reason": reason}, 503)
        return JSONResponse({"status": "ok", "runner": model.program.runner})

    async def scrape(request: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        return as_api_error(error).response()

    routes = [
        *openai_routes(model, bodies, queue, metrics, Threads()),
        Route("/health", health),
        Route("/metrics", scrape),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(Gate, access)],
        exception_handlers={ApiError: refuse, HTTPException: refuse},
    )
