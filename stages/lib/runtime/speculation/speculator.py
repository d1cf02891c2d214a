"""Chooses the guesses of each decode step: as many as raise its expected tokens for its cost, or none."""

from bisect import bisect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from time import perf_counter

import numpy as np

from stages.lib.runtime.completion import Completion
from stages.lib.runtime.scheduling.scheduler import NO_SLOT, ScheduledRequest
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.speculation.drafters import Drafter
from stages.lib.runtime.speculation.estimates import Acceptance, Costs, Forecast
from stages.lib.runtime.speculation.guessers import Guess, Guesser

_CONFIDENCES = (0.3, 0.5, 0.7, 0.9)
"""These divide a drafter's guesses into grades, by the probability that it gives them itself."""
_CHANCE_BY_CONFIDENCE = (0.3, 0.5, 0.7, 0.85, 0.95)
_CHANCE_OF_DRAFT = 0.8
_COST_OF_COLUMN = 0.1
"""The first estimate of what one more token in every row costs a device, whose arithmetic is ample."""

Chains = dict[ScheduledRequest, list[Guess]]


@dataclass
class _Record:
    """What is known of one answer. It is shared with no other, so the counts reveal nothing of theirs."""

    guessers: list[Guesser]
    drafted: Acceptance
    """Of all the drafter's guesses, which says whether to run it."""
    by_confidence: Acceptance
    """Of the same guesses by grade, which says whether to check one."""


class Speculator:
    """It belongs to the batcher's thread. No choice that it makes can change an answer."""

    def __init__(
        self,
        sequences: Sequences,
        guessers: Sequence[Callable[[Completion], Guesser]],
        drafter: Drafter | None = None,
    ) -> None:
        self._allocator, self._guessers, self.drafter = sequences.allocator, guessers, drafter
        self._most = min(
            sequences.most_tentative, (drafter.sequences if drafter else sequences).most_tentative
        )
        self._records: dict[ScheduledRequest, _Record] = {}
        self.costs = Costs()

    def guess(self, requests: Collection[ScheduledRequest]) -> dict[ScheduledRequest, list[int]]:
        """Return the guesses to run after each request's last token. Their state has been reserved."""
        limits = {request: most for request in requests if (most := self._limit(request))}
        chains = {request: self._best_chain(request, most) for request, most in limits.items()}
        forecast = Forecast(len(requests), self.costs.of_run(self._size([1] * len(requests))))
        if self.drafter:
            self._draft(self.drafter, chains, limits, forecast)
        # A guess takes only memory that is free. It never displaces a request or a kept prefix.
        chosen, reserve = self._choose(chains, forecast), self._allocator.reserve
        return {r: tokens for r, tokens in chosen.items() if reserve(r.slot, r.length + len(tokens))}

    def note_run(self, lengths: Sequence[int], seconds: float) -> None:
        """Take note of how long a decode step took, whose requests ran so many tokens each."""
        self.costs.note_run(self._size(lengths), seconds)

    def release_ended(self) -> None:
        """Forget the requests that no longer have a slot."""
        for request in [request for request in self._records if request.slot == NO_SLOT]:
            del self._records[request]
        if self.drafter:
            self.drafter.release_ended()

    def clear(self) -> None:
        self._records.clear()
        if self.drafter:
            self.drafter.clear()

    def _size(self, lengths: Sequence[int]) -> int:
        """Return the number of tokens by which the cost of such a step is reckoned."""
        return sum(lengths)

    def _limit(self, request: ScheduledRequest) -> int:
        """No guess passes the answer's limit, or the length at which LongRoPE rotates every key anew."""
        completion, original = request.completion, self._allocator.original_context or 0
        left = completion.max_new_tokens - len(completion.token_ids) - 1
        most = min(self._most, left) if completion.takes_guesses else 0
        return min(most, original - request.length) if request.length <= original else most

    def _record(self, request: ScheduledRequest) -> _Record:
        if request not in self._records:
            guessers = [make(request.completion) for make in self._guessers]
            drafts = Acceptance([_CHANCE_OF_DRAFT]), Acceptance(_CHANCE_BY_CONFIDENCE)
            self._records[request] = _Record(guessers, *drafts)
        return self._records[request]

    def _best_chain(self, request: ScheduledRequest, most: int) -> list[Guess]:
        return max((each.guess(most) for each in self._record(request).guessers), key=_worth, default=[])

    def _draft(
        self, drafter: Drafter, chains: Chains, limits: dict[ScheduledRequest, int], forecast: Forecast
    ) -> None:
        """Draft for as long as one more guess is likely to repay its two runs, and keep the better chains."""
        costs, records, ahead = self.costs, self._records, Forecast(forecast.tokens, forecast.cost)
        drafted: Chains = {}
        grades: dict[ScheduledRequest, list[tuple[int, int]]] = {}
        for request, chain in chains.items():
            record, answer = records[request], request.completion.token_ids
            for acceptance in (record.drafted, record.by_confidence):
                acceptance.settle(answer)
            if not chain or chain[0].chance < record.drafted.chances[0]:
                drafted[request], grades[request] = [], []
        going = list(drafted)
        while going := self._worth_drafting({request: drafted[request] for request in going}, ahead):
            started, size = perf_counter(), self._size([1] * len(going))
            logits = drafter.logits({request: [g.token for g in drafted[request]] for request in going})
            for request, own in logits.items():
                token, grade = _likeliest(own)
                chance = _chance(drafted[request]) * records[request].by_confidence.chances[grade]
                drafted[request].append(Guess(token, chance))
                grades[request].append((token, grade))
                ahead.add(chance, costs.per_token)
            if len(logits) == len(going):  # Otherwise it is still reading a prompt.
                costs.note_draft(size, perf_counter() - started)
            for each in (forecast, ahead):
                each.add(0, costs.drafting * costs.of_run(size))
            going = [request for request in logits if len(drafted[request]) < limits[request]]
        for request, chain in drafted.items():
            record, position = records[request], len(request.completion.token_ids)
            record.by_confidence.expect(position, grades[request])
            record.drafted.expect(position, [(guess.token, 0) for guess in chain])
            chains[request] = max(chains[request], chain, key=_worth)
            if not chain:
                record.drafted.forget()
        if not any(drafted.values()):
            costs.forget_drafting()

    def _worth_drafting(self, drafted: Chains, ahead: Forecast) -> list[ScheduledRequest]:
        """Return the requests whose next guess is worth its place in both runs, if they repay a run."""
        costs = self.costs
        each = costs.per_token * (1 + costs.drafting)
        chances = {r: _chance(chain) * self._records[r].drafted.chances[0] for r, chain in drafted.items()}
        worthy = {request: chance for request, chance in chances.items() if ahead.gains_by(chance, each)}
        is_repaid = ahead.gains_by(sum(worthy.values()), costs.drafting + each * len(worthy))
        return list(worthy) if is_repaid else []

    def _choose(self, chains: Chains, forecast: Forecast) -> dict[ScheduledRequest, list[int]]:
        """Take the likeliest guesses of any request first. A chain's chances fall, so it stays in order."""
        per_token = self.costs.per_token
        chosen: dict[ScheduledRequest, list[int]] = {}
        offers = [(guess, request) for request, chain in chains.items() for guess in chain]
        for guess, request in sorted(offers, key=lambda offer: -offer[0].chance):
            if not forecast.gains_by(guess.chance, per_token):
                break
            forecast.add(guess.chance, per_token)
            chosen.setdefault(request, []).append(guess.token)
        return chosen


class PaddingSpeculator(Speculator):
    """Where shapes are fixed, one guess costs a step as much as all. So it takes all of them, or none."""

    def __init__(
        self,
        sequences: Sequences,
        guessers: Sequence[Callable[[Completion], Guesser]],
        drafter: Drafter | None = None,
    ) -> None:
        super().__init__(sequences, guessers, drafter)
        self._step_lengths = sequences.runner.step_lengths
        self.costs.per_token = _COST_OF_COLUMN

    def _size(self, lengths: Sequence[int]) -> int:
        return self._step_lengths[-1 if max(lengths, default=1) > 1 else 0]

    @property
    def _cost_of_checking(self) -> float:
        return self.costs.per_token * (self._step_lengths[-1] - self._step_lengths[0])

    def _worth_drafting(self, drafted: Chains, ahead: Forecast) -> list[ScheduledRequest]:
        """Start only if whole chains are likely to repay the check. After that, a guess costs one run."""
        run = self.costs.drafting * self.costs.of_run(self._step_lengths[0])
        chances = {request: self._records[request].drafted.chances[0] for request in drafted}
        if any(drafted.values()):
            is_repaid = ahead.gains_by(sum(_chance(drafted[r]) * chances[r] for r in drafted), run)
        else:
            gains = accumulate(sum(each**n for each in chances.values()) for n in range(1, self._most + 1))
            is_repaid = any(
                ahead.gains_by(x, self._cost_of_checking + n * run) for n, x in enumerate(gains, 1)
            )
        return list(drafted) if is_repaid else []

    def _choose(self, chains: Chains, forecast: Forecast) -> dict[ScheduledRequest, list[int]]:
        gain = sum(guess.chance for chain in chains.values() for guess in chain)
        if not forecast.gains_by(gain, self._cost_of_checking):
            return {}
        return {request: [guess.token for guess in chain] for request, chain in chains.items() if chain}


def _chance(chain: Sequence[Guess]) -> float:
    return chain[-1].chance if chain else 1.0


def _worth(chain: Sequence[Guess]) -> float:
    """Rank a chain. The square favours a few likely guesses over many that would not be worth checking."""
    return sum(guess.chance**2 for guess in chain)


def _likeliest(logits: np.ndarray) -> tuple[int, int]:
    """Return a drafter's guess and its grade."""
    token = int(logits.argmax())
    with np.errstate(invalid="ignore"):  # A drafter that overflows only guesses badly.
        return token, bisect(_CONFIDENCES, 1 / np.exp(logits - logits[token]).sum())
