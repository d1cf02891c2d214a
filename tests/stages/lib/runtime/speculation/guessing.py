"""Guessers whose share of right guesses a test chooses, and a speculator that runs every guess it gets."""

import numpy as np

from stages.lib.runtime.speculation.estimates import Costs
from stages.lib.runtime.speculation.guessers import Guess
from stages.lib.runtime.speculation.speculator import Speculator


class FixedCosts(Costs):
    """Costs that no clock changes. By default a guess costs nothing."""

    def __init__(self, per_token=0.0, drafting=0.0):
        super().__init__()
        self.per_token, self.drafting = per_token, drafting

    def note_run(self, tokens, seconds):
        pass

    note_draft = note_run

    def forget_drafting(self):
        pass


def speculator(sequences, guessers=(), drafter=None, kind=Speculator, **costs):
    made = kind(sequences, guessers, drafter)
    made.costs = FixedCosts(**costs)
    return made


def oracle(answer_of, share, seed=0):
    """Return a guesser's class that knows each completion's answer, and gives this share of it rightly."""
    random = np.random.default_rng(seed)

    class Oracle:
        def __init__(self, completion):
            self.so_far, self.answer = completion.token_ids, answer_of(completion)

        def guess(self, most):
            rest = [*self.answer[len(self.so_far) :], *[0] * most][: random.integers(1, most + 1)]
            return [Guess(token if random.random() < share else abs(token - 1), 0.9) for token in rest]

    return Oracle


def guesses(completions):
    """Return the numbers of guesses that were accepted and that were checked."""
    return sum(each.accepted_tokens for each in completions), sum(each.draft_tokens for each in completions)
