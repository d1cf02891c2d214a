"""A completion is one answer in the making. It turns the logits that it is given into tokens and text."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from threading import Event
from typing import Protocol

import numpy as np

from stages.lib.runtime.forks import HomeProcess
from stages.lib.runtime.results import FinishReason, Output, TokenLogprobs
from stages.lib.runtime.sampling.decoding import Decoding
from stages.lib.runtime.sampling.sampler import (
    Constraint,
    DeviceSampler,
    Draw,
    NotFiniteError,
    Sampler,
    token_logprobs,
)
from stages.lib.runtime.spans import Span
from stages.lib.runtime.text.stream import StopStrings


@dataclass(slots=True)
class Update:
    """Tells of one new token, of the end of an answer, or of both."""

    index: int
    """The prompt's place among those that were submitted together."""
    token_id: int | None
    text: str
    """The text that is now certain. Part of a character or of a stop string is held back."""
    logprobs: TokenLogprobs | None = None
    finish_reason: FinishReason | None = None


class Detokenizer(Protocol):
    """Turns one answer's tokens into text as they come."""

    def push(self, token: int, /) -> str:
        """Return the text that this token completes."""

    def flush(self) -> str:
        """Return the text that is still held back."""


class Completion:
    """Any thread may call `wait` and `cancel`. The other methods are for the scheduler's."""

    def __init__(
        self,
        prompt: Span,
        decoding: Decoding,
        detokenizer: Detokenizer,
        stop_token_ids: Collection[int],
        index: int = 0,
        on_update: Callable[[Update], None] | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        """`decoding.max_new_tokens` must be a number by now."""
        assert decoding.max_new_tokens is not None
        self.prompt, self.decoding, self.index = prompt.with_keys(), decoding, index
        self.max_new_tokens = decoding.max_new_tokens
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] = []
        """One for each token of the prompt but the first, which nothing predicts."""
        self.logits: np.ndarray | None = None
        """The logits after the prompt. Only a completion that is to have no tokens keeps them."""
        self.cached_tokens = 0
        """How many of the prompt's tokens did not have to be computed."""
        self.draft_tokens = self.accepted_tokens = 0
        """How many tokens were guessed ahead and checked, and how many of those were right."""
        self.takes_guesses = True
        self.constraint = constraint
        self.finish_reason: FinishReason | None = None
        self.error: BaseException | None = None
        self.started_at: float | None = None
        """The `monotonic` time at which it first got a slot."""
        self.decode_clock = [0.0, 0.0]
        """The scheduler's total time in decode steps, before this answer's first step and after its last."""
        self.on_cancel: Callable[[Completion], None] | None = None
        self._sampler = Sampler(decoding.sampling, index, prompt.token_ids, constraint)
        self._detokenizer, self._stop_strings = detokenizer, StopStrings(decoding.stop)
        self._stop_token_ids = {*decoding.stop_token_ids, *(() if decoding.ignore_stop else stop_token_ids)}
        self._pieces: list[str] = []
        self._on_update, self._ended = on_update, Event()
        self._home = HomeProcess()

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the answer, if one did."""
        return self._stop_strings.found

    def wait(self) -> Output:
        """Return the answer once it has ended, or raise what made it fail."""
        if not self._ended.is_set():
            self._home.check()
            self._ended.wait()
        if self.error is not None:
            raise self.error
        assert self.finish_reason is not None
        return Output(
            self.token_ids,
            "".join(self._pieces),
            self.finish_reason,
            len(self.prompt),
            self.cached_tokens,
            None if self.decoding.logprobs is None else self.logprobs,
            None if self.decoding.prompt_logprobs is None else self.prompt_logprobs,
            self.draft_tokens,
            self.accepted_tokens,
        )

    def cancel(self) -> None:
        """End the answer before the program's next run, unless it has ended."""
        if self.finish_reason is None and self.on_cancel is not None:
            self.on_cancel(self)

    def span(self, start: int, stop: int) -> Span:
        """Return tokens of the prompt, or of the answer so far. Both are counted from the prompt's start."""
        following, asked = len(self.prompt) + len(self.token_ids) - stop, len(self.prompt)
        if start < asked:
            return replace(self.prompt[start:stop], following=following)
        return Span(self.token_ids[start - asked : stop - asked], following=following)

    def score_prompt(self, start: int, logits: np.ndarray) -> None:
        """Take the logits after each of the prompt's tokens from `start` on. Some may have come before."""
        scored = len(self.prompt_logprobs)
        for row, token in zip(logits[scored - start :], self.prompt.token_ids[scored + 1 :], strict=False):
            self.prompt_logprobs.append(token_logprobs(row, int(token), self.decoding.prompt_logprobs or 0))

    def draw_for(self, device: DeviceSampler) -> Draw | None:
        """Return what the device needs to choose the next token, or None if this answer needs the logits."""
        return self._sampler.draw_for(device) if self.decoding.logprobs is None else None

    def take(self, draw: Draw) -> Update:
        """Go on with the token that a device has chosen."""
        return self._add(self._sampler.take(draw), None)

    def advance(self, logits: np.ndarray) -> Update:
        """Choose the next token from the logits after all that has been so far."""
        if not self.max_new_tokens:
            self.logits = logits.copy()
            return Update(self.index, None, "", None, "length")
        token, logprobs = self._sampler.choose(logits), None
        if self.decoding.logprobs is not None:
            self.logprobs.append(logprobs := token_logprobs(logits, token, self.decoding.logprobs))
        return self._add(token, logprobs)

    def _add(self, token: int, logprobs: TokenLogprobs | None) -> Update:
        self.token_ids.append(token)
        text = self._stop_strings.push(self._detokenizer.push(token))
        is_stop = token in self._stop_token_ids
        if not (is_stop or self._stop_strings.found or len(self.token_ids) == self.max_new_tokens):
            return Update(self.index, token, text, logprobs)
        text += self._stop_strings.push(self._detokenizer.flush()) + self._stop_strings.flush()
        return Update(
            self.index, token, text, logprobs, "stop" if is_stop or self._stop_strings.found else "length"
        )

    def verify(self, guesses: Sequence[int], logits: np.ndarray) -> Iterator[Update]:
        """Choose tokens for as long as each is the one that was guessed. Row i follows the first i guesses.

        Each is drawn just as it would be with no guesses, so equal logits give equal tokens. A guess that
        overflows spoils the rows before it too. So such a row gives no token, and is left to a plain step.
        """
        self.draft_tokens += len(guesses)
        for row, guess in zip(logits, (*guesses, None), strict=True):
            try:
                update = self.advance(row)
            except NotFiniteError:
                self.takes_guesses = False
                return
            self.accepted_tokens += update.token_id == guess
            yield update
            if update.token_id != guess or update.finish_reason is not None:
                return

    def report(self, update: Update) -> None:
        """Pass an update on. What the listener raises becomes this completion's error."""
        self._pieces.append(update.text)
        self.finish_reason = update.finish_reason
        try:
            if self._on_update is not None:
                self._on_update(update)
        except BaseException as error:
            self.error = self.error or error
        if update.finish_reason is not None:
            self._on_update = None
            self._ended.set()
