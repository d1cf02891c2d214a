"""Measures and parses a request's body, and declares the fields that steer generation.

A field that is not declared is refused.
"""

import hashlib
from codecs import BOM_UTF8
from collections.abc import Iterable
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json, to_json

from pipeline.server.errors import ApiError, unsupported

JsonObject = dict[str, Any]
T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
"""A list whose check ends at the first wrong item. An error takes a thousand times an item's memory."""
MAX_VALUES = 100_000
MAX_DEPTH = 100
"""A chat template may indent what it is given, which multiplies its size by its depth."""
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class Fields(BaseModel):
    """A JSON object of a request. A null counts as an absent field."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    IGNORED: ClassVar[set[str]] = set()
    """These fields cannot change the answer."""

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value for name, value in fields.items() if value is not None and name not in cls.IGNORED
        }


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


class StreamOptions(Fields):
    IGNORED = {"include_obfuscation", "continuous_usage_stats"}
    include_usage: bool = False


class GenerationBody(Fields):
    """The fields that every endpoint which generates takes."""

    IGNORED = {
        *("metadata", "store", "service_tier", "prediction"),
        *("prompt_cache_options", "prompt_cache_retention"),
    }
    MAX_TOKEN_IDS: ClassVar[int] = 0
    model: str | None = None
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    n: int = Field(1, ge=1, lt=2**63)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[
        Items[Annotated[str, Field(min_length=1, max_length=1000)]], BeforeValidator(_as_list)
    ] = Field([], max_length=32)
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(strict=False, ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    # OpenAI lacks the rest, which are spelt as vLLM and llama.cpp spell them.
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    ignore_eos: bool = False
    cache_salt: str | None = None

    @property
    def answers(self) -> int:
        """How many answers the request asks for in all."""
        return self.n

    @property
    def images(self) -> int:
        return 0

    @property
    def has_plain_answers(self) -> bool:
        """Whether answers are only text, with no log-probabilities to spell and no tool calls to parse."""
        raise NotImplementedError

    def prefix_scope(self, api_key: str | None) -> str:
        """Return a name that is equal for the requests which may reuse each other's prefixes."""
        parts = [api_key, self.cache_salt, self.prompt_cache_key, self.user, self.safety_identifier]
        return hashlib.sha256(to_json(parts)).hexdigest()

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
        if fault["type"] == "extra_forbidden":
            raise unsupported(param, f"This server does not support `{param}`. Leave it out.")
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
