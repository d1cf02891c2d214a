"""Lists the routes of OpenAI's API."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from pipeline.server.bodies import JsonObject
from pipeline.server.endpoint import Api, Core
from pipeline.server.generation.model import GENERATE
from pipeline.server.models import ServedModel
from pipeline.server.openai.chat import answer_chat
from pipeline.server.openai.chat_body import ChatBody
from pipeline.server.openai.completions import CompletionBody, complete
from pipeline.server.openai.errors import openai_error
from pipeline.server.openai.responses import ResponseAnswer
from pipeline.server.openai.responses_body import ResponseBody
from pipeline.server.openai.tokenize import TokenizeBody, tokenize
from stages.lib.runtime.base_program import BaseProgram


def openai_api(core: Core) -> Api:
    async def models(request: Request) -> Response:
        """List each model's name, `use`, `max_model_len` and `runner`, and which program it is."""
        entries = [_entry(model, name) for model in core.models for name in model.names]
        return JSONResponse({"object": "list", "data": entries})

    async def one_model(request: Request) -> Response:
        """Give the same for one model, or 404 if the server has none of that name."""
        name = request.path_params["name"]
        return JSONResponse(_entry(core.models.named(name), name))

    routes = [
        core.route("/v1/chat/completions", GENERATE, ChatBody, answer_chat),
        core.route("/v1/completions", GENERATE, CompletionBody, complete),
        core.route("/v1/responses", GENERATE, ResponseBody, ResponseAnswer),
        core.route("/tokenize", GENERATE, TokenizeBody, tokenize),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", one_model),
    ]
    return Api(routes, openai_error)


def _entry(model: ServedModel[BaseProgram], name: str) -> JsonObject:
    return {"id": name, "object": "model", "created": model.created, "owned_by": "pipeline"} | {
        "parent": None if name == model.name else model.name,
        "use": model.use,
        "max_model_len": model.max_length,
        "runner": model.program.runner,
        "checkpoint": model.identity.checkpoint,
        "merged_adapter": model.identity.merged_adapter,
        "target": model.target,
        "precision": model.precision,
        "digest": model.identity.digest,
        "system_fingerprint": model.fingerprint,
    }
