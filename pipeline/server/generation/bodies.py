"""Declares the fields that steer generation in every API. Most are spelt as OpenAI and vLLM spell them."""

import hashlib
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic_core import to_json

from pipeline.server.bodies import Body, Items, as_list


def _as_stops(stop: Any) -> Any:
    return [each for each in as_list(stop) if each != ""]


def _without_minus_one(most: Any) -> Any:
    return None if most == -1 else most


Stops = Annotated[
    Items[Annotated[str, Field(max_length=1000)]], Field(max_length=32), BeforeValidator(_as_stops)
]
MostTokens = Annotated[Annotated[int, Field(ge=0)] | None, BeforeValidator(_without_minus_one)]
"""A ceiling on an answer's tokens. None or -1 leaves only that of the context."""


class GenerationBody(Body):
    IGNORED = {
        *("metadata", "store", "service_tier", "prediction", "cache_control"),
        *("prompt_cache_options", "prompt_cache_retention", "keep_alive", "cache_prompt"),
    }
    REFUSED = {
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar")),
        **dict.fromkeys(("structured_outputs", "grammar", "json_schema", "allowed_token_ids", "bad_words")),
        **dict.fromkeys(("chat_template", "truncate_prompt_tokens", "prompt_logprobs", "moderation", "lora")),
        **dict.fromkeys(("typical_p", "repeat_penalty", "length_penalty"), 1),
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
        "use_beam_search": False,
        "include_stop_str_in_output": False,
        "skip_special_tokens": True,
        "n_predict": -1,
    }
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None
    n: int = Field(1, ge=1, le=1)
    stream: bool = False
    stop: Stops = []
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[Annotated[int, Field(strict=False, ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    min_tokens: int | None = Field(None, ge=0)
    stop_token_ids: Items[int] = Field([], max_length=32)
    ignore_eos: bool = False

    @property
    def answers(self) -> int:
        return self.n

    @property
    def scope_fields(self) -> list[str | None]:
        """The fields in which two requests must agree to share a prefix."""
        return [self.cache_salt, self.prompt_cache_key, self.user, self.safety_identifier]


def prefix_scope(api_key: str | None, fields: list[str | None]) -> str:
    """Return a name that is equal for the requests which may reuse each other's prefixes."""
    return hashlib.sha256(to_json([api_key, *fields])).hexdigest()
