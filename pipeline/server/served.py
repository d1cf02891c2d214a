"""The model that is served, and what both endpoints ask of it."""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

from pipeline.server.bodies import GenerationBody, JsonObject
from pipeline.server.errors import ApiError
from pipeline.server.limits import Limits
from stages.lib.runtime.completion import Completion, Update
from stages.lib.runtime.program import Program
from stages.lib.runtime.sampling.decoding import Decoding
from stages.lib.runtime.sampling.grammar import GrammarCompiler, GrammarConstraint
from stages.lib.runtime.sampling.sampler import Sampling
from stages.lib.runtime.spans import Span
from stages.lib.runtime.text.stream import TextStream

LEAST_LOGPROB = -9999.0
"""JSON has no minus infinity, and OpenAI writes this in its place."""
MAX_CHARACTERS_PER_TOKEN = 64
"""A text that is longer than this for each token of the context is refused without being tokenized."""
MAX_LOGPROBS = 1_000_000
"""A request's log-probabilities stay in memory until its last answer ends, at about 200 bytes each."""
_COUNTED_CHARACTERS = 2**15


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
    checkpoint_settings: bool | None = None
    """Whose defaults for sampling hold: the checkpoint's if True, and OpenAI's if False. With None they are
    the checkpoint's, but OpenAI's temperature holds where the checkpoint does not say whether to sample."""
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def capacity(self) -> int:
        """How many answers may run or wait."""
        return self.program.slots + self.limits.max_queue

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

    def check_length(self, text: str, param: str) -> None:
        """Refuse a text that is far too long for the context, without tokenizing all of it.

        The tokenizer takes hundreds of bytes for each character, so a long text is counted in pieces first.
        The cuts change the count a little, which the factor of 2 allows for.
        """
        too_long = f"the prompt has {len(text)} characters"
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self.program.ctx_len:
            raise self._too_long(too_long, param)
        tokens = 0
        for end in range(_COUNTED_CHARACTERS, len(text), _COUNTED_CHARACTERS):
            tokens += len(self.program.codec.encode(text[end - _COUNTED_CHARACTERS : end]))
            if tokens > 2 * self.program.ctx_len:
                raise self._too_long(too_long, param)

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

    def sampling(self, temperature: float | None = None, **given: Any) -> Sampling:
        """Return a request's settings over the server's defaults. One that is None is not given."""
        is_applied = self.checkpoint_settings is not False
        is_decided = self.checkpoint_settings or (is_applied and self.program.says_whether_to_sample)
        if temperature is None and not is_decided:
            temperature = 1.0
        return self.program.sampling(checkpoint_settings=is_applied, temperature=temperature, **given)

    def decoding(
        self, body: GenerationBody, max_new_tokens: int, logprobs: int | None, *, echoed_tokens: int = 0
    ) -> Decoding:
        """Return how to generate. With `echoed_tokens`, those of all the prompts, they get scores too."""
        if logprobs is not None and body.answers > 1:
            wanted = (body.answers * max_new_tokens + body.n * echoed_tokens) * (logprobs + 1)
            if wanted > MAX_LOGPROBS:
                raise ApiError(
                    f"The answers could have {wanted} log-probabilities, and several may have {MAX_LOGPROBS} "
                    "between them. Lower `max_tokens`, or ask for fewer answers at once.",
                    param="logprobs",
                )
        given = body.model_dump(
            include={"temperature", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
        )
        sampling = self.sampling(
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
            prompt_logprobs=logprobs if echoed_tokens else None,
        )


def spelling(token: bytes) -> str:
    """Return a token as log-probabilities name it. OpenAI escapes one that is only a part of a character."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
