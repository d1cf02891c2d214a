"""A record follows one request through the server, and ends as a line of the log and in the metrics.

It never holds a request's text or its key.
"""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from time import monotonic
from typing import Any, Self

from starlette.responses import JSONResponse
from starlette.types import Scope

from pipeline.server.bodies import JsonObject
from pipeline.server.errors import ApiError

CLIENT_LEFT = 499
ErrorForm = Callable[[ApiError], JsonObject]
"""Writes an error as one API does."""


@dataclass(frozen=True)
class Usage:
    """Counts a request's tokens. A prompt counts once, however many answers it has."""

    prompt: int = 0
    cached: int = 0
    """The prompt's tokens that were not computed again."""
    generated: int = 0
    reasoning: int = 0
    draft: int = 0
    """The tokens that were guessed ahead and checked, of which `accepted` were right."""
    accepted: int = 0


@dataclass
class Times:
    """Says when a request reached each point, by `monotonic`. One that it has not reached is None."""

    submitted: float | None = None
    started: float | None = None
    first_output: float | None = None
    last_token: float | None = None

    def phases(self) -> dict[str, float]:
        """Return the seconds of each phase that has ended."""
        points = pairwise((self.submitted, self.started, self.first_output, self.last_token))
        spans = zip(("queue", "prefill", "decode"), points, strict=True)
        return {name: stop - start for name, (start, stop) in spans if start and stop}


@dataclass
class Record:
    id: str
    method: str
    path: str
    """The route's path, or "other". The request's own could be any text."""
    error_form: ErrorForm
    arrived: float = field(default_factory=monotonic)
    status: int = 0
    code: str | None = None
    model: str = ""
    """It is empty until the request has named a model that the server has."""
    usage: Usage | None = None
    times: Times = field(default_factory=Times)

    @classmethod
    def of(cls, scope: Scope) -> Self:
        record: Self = scope["record"]
        return record

    def refusal(self, error: ApiError) -> JSONResponse:
        """Note an error, and return the response that tells of it."""
        self.status, self.code = error.status, error.code
        return JSONResponse(self.error_form(error), error.status, error.headers)

    def fields(self) -> dict[str, Any]:
        """Return what the log says of the request, which has ended."""
        fields = {name: getattr(self, name) for name in ("id", "method", "path", "model", "status", "code")}
        counts = ("prompt", "cached", "generated") if self.usage else ()
        seconds = self.times.phases() | {"total": monotonic() - self.arrived}
        return (
            {name: value for name, value in fields.items() if value}
            | {f"{name}_tokens": getattr(self.usage, name) for name in counts}
            | {f"{name}_s": round(value, 4) for name, value in seconds.items()}
        )


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"


def request_id(given: str) -> str:
    """Return the id that a client or its proxy chose, if it is fit for a log, or else a new one."""
    return given if re.fullmatch(r"[A-Za-z0-9_.:-]{1,64}", given) else new_id("req_")
