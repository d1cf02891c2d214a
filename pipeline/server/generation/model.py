"""A served model that generates text. It checks a prompt's length, and turns fields into settings."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from pipeline.server.errors import ApiError
from pipeline.server.generation.bodies import GenerationBody
from pipeline.server.limits import Limits
from pipeline.server.models import Identity, ServedModel
from stages.errors import InputError
from stages.lib.runtime.program import Program
from stages.lib.runtime.sampling.decoding import Decoding
from stages.lib.runtime.sampling.grammar import GrammarCompiler
from stages.lib.runtime.sampling.sampler import Sampling
from stages.lib.runtime.spans import Span
from stages.lib.runtime.text.conversation import Conversation

GENERATE = ("generate",)
"""The uses of an endpoint that needs a `LanguageModel`."""
MAX_CHARACTERS_PER_TOKEN = 64
"""A text that is longer than this for each token of the context is refused without being tokenized."""
MAX_LOGPROBS = 1_000_000
"""A request's log-probabilities stay in memory until its last answer ends, at about 200 bytes each."""
_COUNTED_CHARACTERS = 2**15


class LanguageModel(ServedModel[Program]):
    def __init__(
        self, program: Program, identity: Identity, limits: Limits, checkpoint_settings: bool | None = None
    ) -> None:
        """`checkpoint_settings` says whose defaults for sampling hold: the checkpoint's, or OpenAI's.

        With None they are the checkpoint's, but the temperature is 1 where it does not say whether to sample.
        """
        super().__init__(program, identity, limits, program.slots)
        (self.use,), self._checkpoint_settings = GENERATE, checkpoint_settings

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.program.adapters)

    @property
    def max_length(self) -> int:
        return self.program.ctx_len

    @cached_property
    def grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.program.codec.vocabulary_json(), self.program.stop_token_ids)

    def preload(self) -> None:
        """Do now what the first request would wait for, and refuse settings that cannot be applied."""
        self.program.preload()
        self.sampling()
        with suppress(InputError):  # There may be no chat template.
            self.program.codec.render(Conversation([{"role": "user", "content": "Hello"}]))

    def gauges(self) -> dict[str, int]:
        load = self.program.load
        return super().gauges() | {
            "slots": self.program.slots,
            "answers_running": load.running,
            "answers_waiting": load.waiting,
            "snapshot_bytes": load.snapshot_bytes,
        }

    def retire(self) -> None:
        self.program.snapshot_limit = 0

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

    def check_room(self, prompt_tokens: int, param: str) -> None:
        """Refuse a prompt that leaves the context no room for an answer."""
        if prompt_tokens >= self.program.ctx_len:
            raise self._too_long(f"the prompt has {prompt_tokens} and the answer needs 1", param)

    def _too_long(self, cause: str, param: str) -> ApiError:
        return ApiError(
            f"This model's maximum context length is {self.program.ctx_len} tokens, but {cause}. "
            "Shorten the prompt.",
            param=param,
            code="context_length_exceeded",
        )

    def sampling(self, temperature: float | None = None, **given: Any) -> Sampling:
        """Return a request's settings over the server's defaults. One that is None is not given."""
        is_applied = self._checkpoint_settings is not False
        is_decided = self._checkpoint_settings or (is_applied and self.program.says_whether_to_sample)
        if temperature is None and not is_decided:
            temperature = 1.0
        return self.program.sampling(checkpoint_settings=is_applied, temperature=temperature, **given)

    def decoding(
        self,
        body: GenerationBody,
        prompts: Sequence[Span],
        most_tokens: int | None,
        logprobs: int | None,
        *,
        echo: bool = False,
    ) -> Decoding:
        """Return how to generate. With `echo`, the prompts' tokens get log-probabilities too."""
        room = self.program.ctx_len - min(map(len, prompts))
        max_new_tokens = room if most_tokens is None else min(most_tokens, room)
        echoed_tokens = sum(map(len, prompts)) if echo else 0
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
            min_new_tokens=body.min_tokens,
            stop_token_ids=body.stop_token_ids if body.min_tokens else None,
            **given,
        )
        return Decoding(
            max_new_tokens=max_new_tokens,
            sampling=replace(sampling, seed=None if body.seed is None else body.seed % 2**64),
            stop=tuple(body.stop),
            stop_token_ids=body.stop_token_ids,
            ignore_stop=body.ignore_eos,
            logprobs=logprobs,
            adapter=None if body.model == self.name else body.model,
            prompt_logprobs=logprobs if echo else None,
        )
