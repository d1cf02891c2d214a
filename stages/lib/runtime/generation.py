"""The generation loop, which serves every target and mode."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from time import perf_counter

from stages.lib.runtime.results import Metrics
from stages.lib.runtime.sampling import Sampler
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.spans import Span


@dataclass
class Completion:
    """A prompt, how to continue it, and the tokens that have been generated so far."""

    prompt: Span
    max_new_tokens: int
    sampler: Sampler
    on_token: Callable[[int], None] | None = None
    is_done: Callable[[list[int]], bool] = lambda token_ids: False
    """It is asked after each new token whether the completion ends there, as at a stop string."""
    token_ids: list[int] = field(default_factory=list)


def complete(
    sequences: Sequences, completions: Sequence[Completion], stops: Collection[int], started: float
) -> Metrics:
    """Generate the tokens of every completion. One that waits takes the first slot to come free.

    `started` is the `perf_counter` reading from before the prompts were tokenized.
    """
    waiting = deque(completions)
    live: dict[int, Completion] = {}
    prefills = steps = 0
    decode_s = 0.0

    def advance(spans: dict[int, Span]) -> None:
        for slot, logits in sequences.extend(spans).items():
            completion = live[slot]
            completion.token_ids.append(token := completion.sampler.choose(logits[-1]))
            if completion.on_token:
                completion.on_token(token)
            if (
                completion.is_done(completion.token_ids)
                or token in stops
                or len(completion.token_ids) == completion.max_new_tokens
            ):
                del live[slot]
                sequences.release(slot)

    sequences.release_all()
    while waiting or live:
        if waiting and len(live) < sequences.slots:
            free = [slot for slot in range(sequences.slots) if slot not in live][: len(waiting)]
            live.update({slot: waiting.popleft() for slot in free})
            advance({slot: live[slot].prompt for slot in free})
            prefills += len(free) if sequences.prefills_singly else 1
        else:
            before = perf_counter()
            steps += len(live)
            advance({slot: Span(completion.token_ids[-1:]) for slot, completion in live.items()})
            decode_s += perf_counter() - before

    e2e_s = perf_counter() - started
    return Metrics(
        ttft_s=(e2e_s - decode_s) / prefills,
        decode_tokens_per_s=steps / decode_s if steps else 0.0,
        total_tokens_per_s=steps / e2e_s,
        e2e_s=e2e_s,
    )
