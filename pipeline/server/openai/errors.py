"""Writes an error as OpenAI does."""

from pipeline.server.bodies import JsonObject
from pipeline.server.errors import ApiError


def openai_error(error: ApiError) -> JsonObject:
    kind = {429: "rate_limit_error", 500: "server_error"}.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
