"""Measures how often guesses are right and what runs cost, which together say whether a guess is worth it."""

from collections.abc import Sequence
from dataclasses import dataclass

_PRIOR_WEIGHT, _MEMORY = 4, 32
"""A chance starts as if from this many guesses, and is later an average over about this many."""
_STEPS_TO_FORGET = 128
_NUDGE = 1.04
"""A cost moves by this factor towards each measurement. It settles at their median, whatever the outliers."""
_LEAST_COST, _MOST_COST = 0.01, 2.0


class Acceptance:
    """The chance that a guess is right, if those before it are. Each grade of evidence has its own."""

    def __init__(self, priors: Sequence[float]) -> None:
        self.chances, self._priors = list(priors), priors
        self._counts = [_PRIOR_WEIGHT] * len(priors)
        self._position = 0
        self._expected: Sequence[tuple[int, int]] = ()

    def note(self, grade: int, is_right: bool) -> None:
        self._counts[grade] = count = min(self._counts[grade] + 1, _MEMORY)
        self.chances[grade] += (is_right - self.chances[grade]) / count

    def expect(self, position: int, guesses: Sequence[tuple[int, int]]) -> None:
        """Remember the token and the grade of each guess at an answer's tokens from this position on."""
        self._position, self._expected = position, guesses

    def settle(self, answer: Sequence[int]) -> None:
        """Score the expected tokens against the answer. Even a guess that was never run is scored."""
        for (guess, grade), token in zip(self._expected, answer[self._position :], strict=False):
            self.note(grade, guess == token)
            if guess != token:
                break
        self._expected = ()

    def forget(self) -> None:
        """Drift towards the priors, so that a source of guesses that was given up is tried again."""
        for grade, prior in enumerate(self._priors):
            self.chances[grade] += (prior - self.chances[grade]) / _STEPS_TO_FORGET


class Costs:
    """A run of n tokens costs `1 + n * per_token`. The unit is about what reading the weights takes."""

    def __init__(self) -> None:
        self.per_token = 0.3
        self.drafting = 0.2
        """What a run of the drafter costs, as a share of the model's own run of as many tokens."""
        self._tokens, self._seconds = 0, 0.0

    def of_run(self, tokens: int) -> float:
        return 1 + tokens * self.per_token

    def note_run(self, tokens: int, seconds: float) -> None:
        """Compare a decode step with the one before it, which had about the same context and machine."""
        if self._tokens not in (0, tokens):
            is_slower = seconds > self._expected_seconds(tokens)
            self.per_token = _nudged(self.per_token, up=is_slower == (tokens > self._tokens))
        self._tokens, self._seconds = tokens, seconds

    def note_draft(self, tokens: int, seconds: float) -> None:
        if self._tokens:
            up = seconds > self.drafting * self._expected_seconds(tokens)
            self.drafting = _nudged(self.drafting, up=up)

    def forget_drafting(self) -> None:
        """Let the drafter seem a little cheaper, so that a busy moment does not rule it out for ever."""
        self.drafting = max(self.drafting / _NUDGE ** (1 / _MEMORY), _LEAST_COST)

    def _expected_seconds(self, tokens: int) -> float:
        return self._seconds * self.of_run(tokens) / self.of_run(self._tokens)


@dataclass(slots=True)
class Forecast:
    """The tokens that a step is expected to give, and its cost."""

    tokens: float
    cost: float

    def gains_by(self, tokens: float, cost: float) -> bool:
        """Say whether so many more tokens, at this further cost, would raise the step's rate."""
        return tokens * self.cost > cost * self.tokens

    def add(self, tokens: float, cost: float) -> None:
        self.tokens += tokens
        self.cost += cost


def _nudged(cost: float, *, up: bool) -> float:
    return min(max(cost * _NUDGE if up else cost / _NUDGE, _LEAST_COST), _MOST_COST)
