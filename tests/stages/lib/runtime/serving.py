"""Requests for a scheduler that a test steps itself, and seeded traffic in which they come and go."""

import numpy as np

from stages.lib.runtime.completion import Completion
from stages.lib.runtime.decoding import Decoding
from stages.lib.runtime.sampling import Sampling
from stages.lib.runtime.spans import Span

TURN_END = 7


class Digits:
    """Spells each token as its number and a space."""

    def push(self, token):
        return f"{token} "

    def flush(self):
        return ""


def request(prompt, count, index=0, stops=(), on_update=None, constraint=None, **decoding):
    span = prompt if isinstance(prompt, Span) else Span(np.array(prompt))
    return Completion(span, Decoding(count, **decoding), Digits(), stops, index, on_update, constraint)


def drain(scheduler):
    while scheduler.running or scheduler.waiting:
        scheduler.step()


def serve(scheduler, *completions):
    scheduler.add(completions)
    drain(scheduler)
    return [completion.wait() for completion in completions]


def traffic(scheduler, seed, requests, ctx_len, sampled=True, after_step=lambda: None):
    """Return completions that joined at random steps, often sharing a prefix. Some were cancelled."""
    random, completions = np.random.default_rng(seed), []

    def prompt():
        known = []
        if completions and random.random() < 0.75:
            earlier = completions[random.integers(max(len(completions) - 6, 0), len(completions))]
            asked = list(earlier.prompt.token_ids)
            whole = asked + earlier.token_ids
            known = [whole, asked, asked[:-2], whole[: random.integers(len(whole))]][random.integers(4)]
        new = [*random.integers(10, 40, random.integers(1, 12)), TURN_END, 8, 9]
        if known and random.random() < 0.2:
            new = []
        return known + new if len(known + new) <= ctx_len - 8 else [*new, 9]

    while len(completions) < requests or scheduler.running or scheduler.waiting:
        if len(completions) < requests and scheduler.waiting < 2 and random.random() < 0.3:
            sampling = Sampling(float(random.integers(2)) * sampled, seed=len(completions))
            joining = [
                request(prompt(), int(random.integers(1, 9)), index, sampling=sampling)
                for index in range(random.integers(1, 3))
            ]
            scheduler.add(joining)
            completions += joining
        if completions and random.random() < 0.1:
            scheduler.cancel(completions[-random.integers(1, min(len(completions), 4) + 1)])
        scheduler.step()
        after_step()
    return completions
