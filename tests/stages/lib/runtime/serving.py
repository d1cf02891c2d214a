"""Requests for a batcher that a test steps itself, and seeded traffic in which they come and go."""

from bisect import bisect_left

import numpy as np

from stages.errors import InputError
from stages.lib.runtime.completion import Completion
from stages.lib.runtime.sampling.decoding import Decoding
from stages.lib.runtime.sampling.sampler import Sampling
from stages.lib.runtime.spans import Span

TURN_END = 7


class Digits:
    """Spells each token as its number and a space."""

    def push(self, token):
        return f"{token} "

    def flush(self):
        return ""


class Watched(Completion):
    """Keeps the logits from which it chose each token."""

    seen_logits = ()

    def advance(self, logits):
        update = super().advance(logits)
        self.seen_logits += (logits.copy(),)
        return update


def request(prompt, count, index=0, stops=(), on_update=None, constraint=None, **decoding):
    span = prompt if isinstance(prompt, Span) else Span(np.array(prompt))
    return Watched(span, Decoding(count, **decoding), Digits(), stops, index, on_update, constraint)


def drain(batcher):
    while batcher.scheduler.running or batcher.scheduler.waiting:
        batcher.step()


def serve(batcher, *completions):
    batcher.scheduler.add(completions)
    drain(batcher)
    return [completion.wait() for completion in completions]


def traffic(
    batcher, sequences, seed, requests, sampled=True, after_step=lambda: None, longest=12, opening=()
):
    """Return completions that joined at random steps, often sharing a prefix. Some were cancelled.

    Now and then a running request takes a few wrong tokens, as a guess would be, and drops them again. A
    prompt that continues no other starts with `opening`, unless that would make it too long.
    """
    random, completions = np.random.default_rng(seed), []

    def prompt():
        known = list(opening)
        if completions and random.random() < 0.75:
            earlier = completions[random.integers(max(len(completions) - 6, 0), len(completions))]
            asked = list(earlier.prompt.token_ids)
            whole = asked + earlier.token_ids
            known = [whole, asked, asked[:-2], whole[: random.integers(len(whole))]][random.integers(4)]
        new = [*random.integers(10, 40, random.integers(1, longest)), TURN_END, 8, 9]
        if known and random.random() < 0.2:
            new = []
        return known + new if len(known + new) <= sequences.max_length - 7 else [*new, 9]

    while len(completions) < requests or batcher.scheduler.running or batcher.scheduler.waiting:
        if len(completions) < requests and len(batcher.scheduler.waiting) < 2 and random.random() < 0.3:
            sampling = Sampling(float(random.integers(2)) * sampled, seed=len(completions))
            joining = [
                request(prompt(), int(random.integers(1, 9)), index, sampling=sampling)
                for index in range(random.integers(1, 5))
            ]
            batcher.scheduler.add(joining)
            completions += joining
        if completions and random.random() < 0.1:
            batcher.cancel(completions[-random.integers(1, min(len(completions), 4) + 1)])
        if (running := batcher.scheduler.running) and random.random() < 0.2:
            guess_wrongly(batcher.scheduler, sequences, running[random.integers(len(running))], random)
        batcher.step()
        after_step()
    return completions


def guess_wrongly(scheduler, sequences, request, random):
    """Give a request's slot some wrong tokens, and then drop them."""
    length, wrong = sequences.length(request.slot), random.integers(10, 40, random.integers(1, 5))
    stop = length + len(wrong)
    if (
        request.completion.token_ids
        and stop <= sequences.max_length
        and sequences.allocator.reserve(request.slot, stop)
    ):
        sequences.extend({request.slot: Span(wrong, tentative=len(wrong))})
        scheduler.rewind(request, length)


def least_budget(opened):
    """Return the fewest bytes with which a program is not refused."""

    def is_accepted(budget):
        try:
            opened(budget)
        except InputError:
            return False
        return True

    return bisect_left(range(1 << 24), True, lo=1, key=is_accepted)
