"""The generation loop, for every target and mode."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

from stages.lib.runtime.decoder import Decoder
from stages.lib.runtime.results import Metrics
from stages.lib.runtime.rows import Row
from stages.lib.runtime.sampling import Sampler


@dataclass
class Request:
    row: Row
    max_new_tokens: int
    sampler: Sampler
    on_token: Callable[[int], None] | None = None
    token_ids: list[int] = field(default_factory=list)
    """What has been generated so far."""


def serve(decoder: Decoder, requests: Sequence[Request], stops: Collection[int], started: float) -> Metrics:
    """Generate for every request. One that waits takes the first slot to come free.

    `started` is the `perf_counter` reading from before the prompts were tokenized.
    """
    waiting = deque(requests)
    live: dict[int, Request] = {}
    prefills = steps = 0
    decode_s = 0.0

    def accept(logits: dict[int, np.ndarray]) -> None:
        for slot, row in logits.items():
            request = live[slot]
            request.token_ids.append(token := request.sampler.choose(row))
            if request.on_token:
                request.on_token(token)
            if token in stops or len(request.token_ids) == request.max_new_tokens:
                del live[slot]

    while waiting or live:
        if waiting and len(live) < decoder.slots:
            free = [slot for slot in range(decoder.slots) if slot not in live][: len(waiting)]
            live.update({slot: waiting.popleft() for slot in free})
            accept(decoder.prefill({slot: live[slot].row for slot in free}))
            prefills += len(free) if decoder.prefills_singly else 1
        else:
            before = perf_counter()
            steps += len(live)
            accept(decoder.step({slot: request.token_ids[-1] for slot, request in live.items()}))
            decode_s += perf_counter() - before

    e2e_s = perf_counter() - started
    return Metrics(
        ttft_s=(e2e_s - decode_s) / prefills,
        decode_tokens_per_s=steps / decode_s if steps else 0.0,
        total_tokens_per_s=steps / e2e_s,
        e2e_s=e2e_s,
    )
