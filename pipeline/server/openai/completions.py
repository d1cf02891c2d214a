"""/v1/completions: declares a request, and writes its answers."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from pipeline.server.bodies import Items, JsonObject
from pipeline.server.generation.answers import Work
from pipeline.server.generation.bodies import MostTokens
from pipeline.server.generation.model import LanguageModel
from pipeline.server.openai.choices import (
    LEAST_LOGPROB,
    MAX_TOP_LOGPROBS,
    Choices,
    ChoicesBody,
    Names,
    spelling,
)
from stages.lib.runtime.completion import Completion, Update
from stages.lib.runtime.results import TokenLogprobs
from stages.lib.runtime.spans import Span
from stages.lib.runtime.text.codec import TextCodec

NAMES = Names("cmpl-", "text_completion", "text_completion")


def _as_prompts(prompt: Any) -> Any:
    is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return prompt if is_batch else [prompt]


class CompletionBody(ChoicesBody):
    MAX_TOKEN_IDS = 1_000_000
    prompt: Annotated[Items[str | Items[int]], BeforeValidator(_as_prompts)]
    max_tokens: MostTokens = 16
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @property
    def answers(self) -> int:
        return self.n * len(self.prompt)


def complete(body: CompletionBody, model: LanguageModel) -> Choices:
    """Continue one or more texts, or lists of token ids."""
    codec, prompts = model.program.codec, [_encoded(given, model) for given in body.prompt]
    decoding = model.decoding(body, prompts, body.max_tokens, body.logprobs, echo=body.echo)
    choices, streams = [], []
    for given, prompt in zip(body.prompt, prompts, strict=True):
        ids = list(map(int, prompt.token_ids))
        if not isinstance(given, str):
            is_shown = body.echo or body.logprobs is not None
            given = codec.decode(ids, skip_special_tokens=False) if is_shown else ""
        choices += [TextChoice(codec, body, given, ids) for _ in range(body.n)]
        streams += [codec.stream(after=ids) for _ in range(body.n)]
    return Choices(body, model, Work(prompts, decoding, streams), NAMES, choices)


def _encoded(given: str | list[int], model: LanguageModel) -> Span:
    """Return a prompt that fits the context. One that does not is refused before the next is tokenized."""
    if isinstance(given, str):
        model.check_length(given, "prompt")
    else:
        model.check_room(len(given), "prompt")
    prompt = model.program.encode(given, chat=False)
    model.check_room(len(prompt), "prompt")
    return prompt


class TextChoice:
    """Writes one continuation, after its prompt if the request asks for an echo."""

    def __init__(self, codec: TextCodec, body: CompletionBody, prompt: str, ids: list[int]) -> None:
        self._codec, self._prompt_ids = codec, ids
        self._echo, self._has_logprobs = body.echo, body.logprobs is not None
        self._prompt = prompt
        self._offset = len(prompt)
        """Where the next token starts, in characters from the start of the prompt."""

    def chunks(self, update: Update, completion: Completion) -> Iterator[JsonObject]:
        if update.text or update.finish_reason or self._has_logprobs:
            yield self.whole([update], completion)

    def whole(self, updates: Sequence[Update], completion: Completion) -> JsonObject:
        echo, self._echo = self._echo, False
        text = self._prompt * echo + "".join(update.text for update in updates)
        logprobs = self._logprobs(updates, completion if echo else None) if self._has_logprobs else None
        last = updates[-1]
        return {"index": last.index, "text": text, "logprobs": logprobs, "finish_reason": last.finish_reason}

    def _logprobs(self, updates: Sequence[Update], echoed: Completion | None) -> JsonObject:
        new = [update.logprobs for update in updates if update.logprobs]
        tokens = [self._codec.token_bytes(each.token_id) for each in new]
        *offsets, self._offset = accumulate(map(_characters, tokens), initial=self._offset)
        scores: list[TokenLogprobs | None] = [*new]
        if echoed:
            prompt = [self._codec.token_bytes(token_id) for token_id in self._prompt_ids]
            tokens, offsets = prompt + tokens, [*_offsets_in(self._prompt, prompt), *offsets]
            scores = [None, *echoed.prompt_logprobs, *new]  # Nothing predicts the first token.
        return {
            "tokens": [spelling(token) for token in tokens],
            "token_logprobs": [each and max(each.logprob, LEAST_LOGPROB) for each in scores],
            "top_logprobs": [each and self._top(each) for each in scores],
            "text_offset": offsets,
        }

    def _top(self, scores: TokenLogprobs) -> dict[str, float]:
        """Return the likeliest tokens and the chosen one. Of two that are spelt alike, the likelier stays."""
        top: dict[str, float] = {}
        for token_id, logprob in (*scores.top, (scores.token_id, scores.logprob)):
            top.setdefault(spelling(self._codec.token_bytes(token_id)), max(logprob, LEAST_LOGPROB))
        return top


def _offsets_in(text: str, tokens: Sequence[bytes]) -> Iterator[int]:
    """Yield where each token starts. The tokenizer may have added a token or a space to the text."""
    data, position, offset = text.encode(), 0, 0
    for token in tokens:
        yield offset
        found = next(part for part in (token, token.lstrip(), b"") if data.startswith(part, position))
        position, offset = position + len(found), offset + _characters(found)


def _characters(token: bytes) -> int:
    """Return how many characters start in these bytes of UTF-8."""
    return sum(byte & 0xC0 != 0x80 for byte in token)
