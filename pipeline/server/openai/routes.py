"""Lists the routes of OpenAI's API."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from pipeline.server.admission import BodyReader, Queue
from pipeline.server.endpoint import Endpoint
from pipeline.server.exchange import Names
from pipeline.server.metrics import ServerMetrics
from pipeline.server.openai.bodies import ChatBody, CompletionBody
from pipeline.server.openai.chat import prepare_chat
from pipeline.server.openai.completions import prepare_completion
from pipeline.server.served import ServedModel
from pipeline.server.threads import Threads

CHAT = Names("chatcmpl", "chat.completion", "chat.completion.chunk")
COMPLETION = Names("cmpl", "text_completion", "text_completion")


def openai_routes(
    model: ServedModel, bodies: BodyReader, queue: Queue, metrics: ServerMetrics, threads: Threads
) -> list[Route]:
    shared = model, bodies, queue, metrics, threads

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [model.description()]})

    async def one_model(request: Request) -> Response:
        model.check_name(request.path_params["name"])
        return JSONResponse(model.description())

    return [
        Route("/v1/chat/completions", Endpoint(*shared, CHAT, ChatBody, prepare_chat), methods=["POST"]),
        Route(
            "/v1/completions",
            Endpoint(*shared, COMPLETION, CompletionBody, prepare_completion),
            methods=["POST"],
        ),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", one_model),
    ]
