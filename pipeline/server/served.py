"""The model that is served, and what both endpoints ask of it."""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

from pipeline.server.bodies import Body, JsonObject
from pipeline.server.errors import ApiError
from pipeline.server.limits import Limits
from stages.lib.runtime.completion import Completion, Update
from stages.lib.runtime.decoding import Decoding
from stages.lib.runtime.grammar import GrammarCompiler, GrammarConstraint
from stages.lib.runtime.program import Program
from stages.lib.runtime.spans import Span
from stages.lib.runtime.text_stream import TextStream

LEAST_LOGPROB = -9999.0
"""JSON has no minus infinity, and OpenAI writes this in its place."""
MAX_CHARACTERS_PER_TOKEN = 64
"""A text that is longer than this for each token of the context is refused without being tokenized."""


class Choice(Protocol):
    """Writes one answer in the form of its endpoint."""

    reasoning_tokens: int

    def chunks(self, update: Update, completion: Completion) -> Iterator[JsonObject]:
        """Yield what a stream says of the next update."""

    def whole(self, updates: Sequence[Update], completion: Completion) -> JsonObject:
        """Return the answer that is not streamed."""


@dataclass(frozen=True)
class Work:
    """A request that has been checked and tokenized. It has `n` choices in a row for each prompt."""

    prompts: Sequence[Span]
    decoding: Decoding
    choices: Sequence[Choice]
    constraints: Sequence[GrammarConstraint] | None = None
    streams: Sequence[TextStream] | None = None
    """These decode answers that continue their prompts' text."""


@dataclass
class ServedModel:
    program: Program
    name: str
    limits: Limits = field(default_factory=Limits)
    checkpoint_settings: bool = False
    """Whether the checkpoint's generation settings are the defaults, rather than OpenAI's."""
    created: int = field(default_factory=lambda: int(time.time()))

    @cached_property
    def grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.program.codec.vocabulary_json(), self.program.stop_token_ids)

    def special_token(self, text: str) -> int | None:
        return self.grammars.special_token(text)

    def description(self) -> JsonObject:
        """Return the entry in /v1/models."""
        entry = {"id": self.name, "object": "model", "created": self.created, "owned_by": "pipeline"}
        return entry | {"max_model_len": self.program.ctx_len, "runner": self.program.runner}

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = (
                f"This server has only the model {self.name!r}. Ask for that, or start it with --model-name."
            )
            raise ApiError(message, status=404, param="model", code="model_not_found")

    def check_characters(self, characters: int, param: str) -> None:
        if characters > MAX_CHARACTERS_PER_TOKEN * self.program.ctx_len:
            raise self._too_long(f"the prompt has {characters} characters", param)

    def room_after(self, prompt_tokens: int, new_tokens: int, param: str) -> int:
        """Return how many tokens the context has left after a prompt, which must be `new_tokens` or more."""
        if (room := self.program.ctx_len - prompt_tokens) < new_tokens:
            raise self._too_long(f"the prompt has {prompt_tokens} and the answer needs {new_tokens}", param)
        return room

    def _too_long(self, cause: str, param: str) -> ApiError:
        return ApiError(
            f"This model's maximum context length is {self.program.ctx_len} tokens, but {cause}. "
            "Shorten the prompt, or lower max_tokens.",
            param=param,
            code="context_length_exceeded",
        )

    def decoding(
        self, body: Body, max_new_tokens: int, logprobs: int | None, *, echo: bool = False
    ) -> Decoding:
        """Return how to generate. With `echo`, the prompt's tokens get log-probabilities too."""
        given = body.model_dump(
            include={"temperature", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
        )
        if body.temperature is None and not self.checkpoint_settings:
            given["temperature"] = 1.0
        sampling = self.program.sampling(
            checkpoint_settings=self.checkpoint_settings,
            top_p=None if body.top_p is None else max(body.top_p, sys.float_info.min),
            top_k=None if body.top_k is None else max(body.top_k, 0),
            logit_bias=body.logit_bias,
            **given,
        )
        return Decoding(
            max_new_tokens=max_new_tokens,
            sampling=replace(sampling, seed=None if body.seed is None else body.seed % 2**64),
            stop=tuple(body.stop),
            ignore_stop=body.ignore_eos,
            logprobs=logprobs,
            prompt_logprobs=logprobs if echo else None,
        )


def spelling(token: bytes) -> str:
    """Return a token as log-probabilities name it. OpenAI escapes one that is only a part of a character."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
