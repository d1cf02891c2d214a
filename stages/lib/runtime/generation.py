"""Waits for the answers of one call of `generate`, and works out how fast they came."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

from stages.lib.runtime.completion import Completion, Update
from stages.lib.runtime.results import Metrics


@contextmanager
def cancelling(completions: Sequence[Completion]) -> Iterator[None]:
    """Cancel whichever of the completions have not ended when the block is left, as on Ctrl-C."""
    try:
        yield
    finally:
        for completion in completions:
            completion.cancel()


def relay(updates: SimpleQueue[Update], answers: int, on_text: Callable[[int, str], None]) -> None:
    """Pass text on in the caller's own thread, until all the answers have ended."""
    while answers:
        if (update := updates.get()).text:
            on_text(update.index, update.text)
        answers -= update.finish_reason is not None


def metrics(completions: Sequence[Completion], e2e_s: float, at_once: int) -> Metrics:
    """Return the speed of finished completions, of which a prefill takes `at_once`."""
    decode_s = reached = 0.0
    for start, stop in sorted(completion.decode_clock for completion in completions):
        decode_s += max(stop - max(start, reached), 0)
        reached = max(reached, stop)
    steps = sum(len(completion.token_ids[1:]) for completion in completions)
    return Metrics(
        ttft_s=(e2e_s - decode_s) / math.ceil(len(completions) / at_once),
        decode_tokens_per_s=steps / decode_s if steps else 0.0,
        total_tokens_per_s=steps / e2e_s,
        e2e_s=e2e_s,
    )
