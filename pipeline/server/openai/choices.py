"""Chat completions and completions share an envelope, in which each answer is a choice."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from pydantic import Field
from pydantic_core import to_json

from pipeline.server.bodies import Fields, JsonObject
from pipeline.server.errors import ApiError
from pipeline.server.exchange import event
from pipeline.server.generation.answers import Answers, Work
from pipeline.server.generation.bodies import GenerationBody
from pipeline.server.generation.model import LanguageModel
from pipeline.server.openai.errors import openai_error
from pipeline.server.records import new_id
from stages.lib.runtime.completion import Completion, Update

MAX_TOP_LOGPROBS = 20
LEAST_LOGPROB = -9999.0
"""JSON has no minus infinity, and OpenAI writes this in its place."""


class StreamOptions(Fields):
    IGNORED = {"include_obfuscation", "continuous_usage_stats"}
    include_usage: bool = False


class ChoicesBody(GenerationBody):
    n: int = Field(1, ge=1, lt=2**63)
    stream_options: StreamOptions = StreamOptions()


class Choice(Protocol):
    """Writes one answer in the form of its endpoint."""

    def chunks(self, update: Update, completion: Completion) -> Iterator[JsonObject]:
        """Yield what a stream says of the next update."""

    def whole(self, updates: Sequence[Update], completion: Completion) -> JsonObject:
        """Return the answer that is not streamed."""


@dataclass(frozen=True)
class Names:
    """What an endpoint calls its responses."""

    id_prefix: str
    whole: str
    chunk: str


class Choices(Answers):
    def __init__(
        self, body: ChoicesBody, model: LanguageModel, work: Work, names: Names, choices: Sequence[Choice]
    ) -> None:
        super().__init__(body, model, work)
        self._choices, self._with_usage = choices, body.stream and body.stream_options.include_usage
        self._heading = {
            "id": new_id(names.id_prefix),
            "object": names.chunk if body.stream else names.whole,
            "created": int(time.time()),
            "model": self.name,
            "system_fingerprint": model.fingerprint,
        } | ({"usage": None} if self._with_usage else {})

    def document(self, updates: Sequence[Sequence[Update]]) -> Iterator[bytes]:
        # It is made an answer at a time, since answers are far larger as objects.
        yield to_json(self._heading).removesuffix(b"}") + b',"choices":['
        for choice, own, completion in zip(self._choices, updates, self.completions, strict=True):
            yield (b"," if completion.index else b"") + to_json(choice.whole(own, completion))
        yield b'],"usage":%b}' % to_json(self._usage())

    def events(self, update: Update) -> Iterator[bytes]:
        for chunk in self._choices[update.index].chunks(update, self.completions[update.index]):
            yield event(self._heading | {"choices": [chunk]})

    def last_events(self) -> bytes:
        usage = event(self._heading | {"choices": [], "usage": self._usage()}) if self._with_usage else b""
        return usage + b"data: [DONE]\n\n"

    def failure_event(self, error: ApiError) -> bytes:
        return event(openai_error(error))

    def _usage(self) -> JsonObject:
        usage = self.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {
                "reasoning_tokens": usage.reasoning,
                "draft_tokens": usage.draft,
                "accepted_tokens": usage.accepted,
            },
        }


def spelling(token: bytes) -> str:
    """Return a token as log-probabilities name it. OpenAI escapes one that is only a part of a character."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
