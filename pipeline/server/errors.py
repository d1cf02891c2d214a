"""Turns whatever ends a request into an error, which each API then writes in its own form."""

import logging
import traceback
from collections.abc import Mapping

from stages.errors import BuildError, InputError

logger = logging.getLogger(__name__)
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
_MAX_QUOTED = 1000
"""A message or a field's name may quote the request, and is cut to this many characters."""


class ApiError(Exception):
    """A request that gets no answer. `param` names the field at fault, and `code` is for programs."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message[:_MAX_QUOTED])
        self.status, self.param, self.code = status, param and param[:_MAX_QUOTED], code
        self.headers = headers or _HEADERS.get(status)


def unsupported(param: str, message: str) -> ApiError:
    """Return the error for a field that would change the answer, and that we cannot honour."""
    return ApiError(message, param=param, code="unsupported_parameter")


def as_api_error(error: BaseException, request_id: str) -> ApiError:
    """Return what the client is told. A failure that is not the client's is also logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(str(error))
    if isinstance(error, BuildError):
        logger.error("Request %s failed: %s", request_id, error)
        return ApiError(str(error), status=500)
    # The message of an unforeseen exception may quote the prompt, so the log has only where it was raised.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("Request %s failed with %s:\n%s", request_id, type(error).__name__, frames)
    return ApiError("The server failed on this request. Its log says where.", status=500)
