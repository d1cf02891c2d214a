"""Measures and parses a request's body.

Clients send fields that are meant for other servers. One that is known to change the answer is applied or
refused. Any other is ignored, and the log names it once.
"""

import logging
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from pipeline.server.errors import ApiError, unsupported

logger = logging.getLogger(__name__)
JsonObject = dict[str, Any]
T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
"""A list whose check ends at the first wrong item. An error takes a thousand times an item's memory."""
MAX_VALUES = 100_000
MAX_DEPTH = 100
"""A chat template may indent what it is given, which multiplies its size by its depth."""
MAX_LOGGED_FIELDS = 100
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_logged_fields: set[str] = set()


class Fields(BaseModel):
    """A JSON object of a request. A null counts as an absent field."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)
    IGNORED: ClassVar[set[str]] = set()
    """These fields cannot change the answer."""
    REFUSED: ClassVar[Mapping[str, Any]] = {}
    """These would change it, and we lack them. Each is given with the value that changes nothing, if any."""

    @model_validator(mode="before")
    @classmethod
    def _keep_declared(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        declared, kept = _declared(cls), {}
        for name, value in given.items():
            if value is None or name in cls.IGNORED:
                continue
            if name in declared:
                kept[name] = value
            elif name not in cls.REFUSED:
                _log_unknown(name)
            elif value not in (cls.REFUSED[name], "", [], {}):
                raise unsupported(name, f"This server does not support `{name}`. Leave it out.")
        return kept


@cache
def _declared(kind: type[Fields]) -> set[str]:
    return {field.alias or name for name, field in kind.model_fields.items()}


def _log_unknown(name: str) -> None:
    """The name is a client's text, so it is logged only if it looks like a field's."""
    is_new = len(_logged_fields) < MAX_LOGGED_FIELDS and name not in _logged_fields
    if is_new and re.fullmatch(r"[A-Za-z0-9_]{1,40}", name):
        _logged_fields.add(name)
        logger.warning("A request has the unknown field `%s`, which is ignored.", name)


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def text_as(kind: str) -> BeforeValidator:
    """Return a validator that takes a plain text for a list of one part of this type."""
    return BeforeValidator(lambda given: [{"type": kind, "text": given}] if isinstance(given, str) else given)


def as_tagged(choice: Any) -> Any:
    """Return a plain word as the object of that type."""
    return {"type": choice} if isinstance(choice, str) else choice


class Body(Fields):
    """The body of any request for a model."""

    MAX_TOKEN_IDS: ClassVar[int] = 0
    """It may have so many numbers beyond `MAX_VALUES`."""
    model: str | None = None

    @property
    def answers(self) -> int:
        """How many places the request takes in its model's queue."""
        return 1

    @property
    def is_heavy(self) -> bool:
        """Whether it is costly to prepare however few bytes it has, as an image is once it is decoded."""
        return False

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        """Return the fields of a request, or raise an `ApiError` for the first that is wrong."""
        check_json([body], "The body", cls.MAX_TOKEN_IDS)
        try:
            fields = from_json(body.removeprefix(BOM_UTF8), allow_inf_nan=False, cache_strings="keys")
        except ValueError as error:
            raise ApiError(f"The body is not JSON: {error}.") from None
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            fault = error.errors(include_url=False, include_context=False, include_input=False)[0]
        param = ".".join(map(str, fault["loc"]))
        if fault["type"] == "model_type":
            raise ApiError(f"{param or 'The body'} must be a JSON object.", param=param or None)
        raise ApiError(f"{param}: {fault['msg']}.", param=param)


def check_json(texts: Iterable[bytes | bytearray], subject: str, max_numbers: int = 0) -> None:
    """Refuse texts that have too many values between them, or nest them too deep. They need not be valid.

    Parsing makes an object of 60 bytes or more from as few as 3, and holds Python's lock until it is done, so
    no other thread runs meanwhile. Counting the punctuation takes neither the time nor the memory.
    Numbers are small in memory, so there may be `max_numbers` more of those.
    """
    numbers = f", or {max_numbers} token ids" if max_numbers else ""
    too_many = f"{subject} has more than {MAX_VALUES} JSON values{numbers}. Send fewer."
    objects = commas = 0
    for text in texts:
        unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        if (objects := objects + unescaped.count(b'"') // 2) > MAX_VALUES:
            raise ApiError(too_many)
        outside_strings = b"".join(unescaped.split(b'"')[::2])
        brackets = outside_strings.translate(None, _NOT_BRACKETS)
        objects, commas = objects + len(brackets) // 2, commas + outside_strings.count(b",")
        if objects > MAX_VALUES or commas >= MAX_VALUES + max_numbers:
            raise ApiError(too_many)
        if max(accumulate(1 if each in b"[{" else -1 for each in brackets), default=0) > MAX_DEPTH:
            raise ApiError(f"{subject} is nested more than {MAX_DEPTH} deep. Flatten it.")
