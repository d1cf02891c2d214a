"""Guesses with the model's own draft head, which reads the model's final hidden states."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from stages.lib.runtime.runners.runner import Runner
from stages.lib.runtime.scheduling.scheduler import NO_SLOT, ScheduledRequest
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.spans import Span
from stages.lib.runtime.speculation.drafters import Drafter, Guesses


@dataclass
class _Backlog:
    """Holds the model's hidden states that the head has yet to read, each with the token that came next."""

    tokens: list[int] = field(default_factory=list)
    rows: list[np.ndarray] = field(default_factory=list)
    end: int = 0
    """The position in the request after the last of those hidden states."""
    known: int = 0
    """How many tokens the head has read, without its own guesses."""


class DraftHead(Drafter):
    """Reads what the model computes for a request, so it starts after any prefix that was reused."""

    def __init__(self, sequences: Sequences, model: Runner) -> None:
        super().__init__(sequences)
        self._model = model
        self._backlogs: dict[int, _Backlog] = {}

    def follow(self, requests: Iterable[ScheduledRequest]) -> None:
        chunk = self.sequences.chunk_length
        self.release_ended()
        for request in requests:
            # Neither an answer's first token nor its last is guessed.
            if request.slot == NO_SLOT or request.completion.max_new_tokens <= 2:
                continue
            for position, rows in self._model.hidden[request.slot]:
                slot = self._slot(request, position)
                backlog, tokens = self._backlogs[slot], request.tokens(position + 1, position + 1 + len(rows))
                backlog.tokens += tokens
                backlog.rows.extend(rows[: len(tokens)])
                backlog.end = position + len(tokens)
                while len(backlog.tokens) > chunk:
                    self._read({slot: chunk}, wanted=0)

    def logits(self, guesses: Guesses) -> dict[ScheduledRequest, np.ndarray]:
        slots = {self._slots[request]: request for request in guesses if request in self._slots}
        if any(guesses.values()):
            # A further guess takes the head's own output in place of the model's.
            latest = {slot: chunks[-1][1][-1:] for slot, chunks in self.sequences.runner.hidden.items()}
            results = self._run({s: Span([guesses[r][-1]], hidden=latest[s]) for s, r in slots.items()}, 1)
        else:
            results = self._read({slot: len(self._backlogs[slot].tokens) for slot in slots}, wanted=1)
        return {slots[slot]: logits[-1] for slot, logits in results.items()}

    def _slot(self, request: ScheduledRequest, position: int) -> int:
        """Return the request's slot, which is emptied if the model has gone back to compute tokens again."""
        if request not in self._slots or position < self._backlogs[self._slots[request]].end:
            self._release(request)
            self._slots[request] = slot = self._free_slots()[0]
            self._backlogs[slot] = _Backlog()
        return self._slots[request]

    def _read(self, counts: Mapping[int, int], wanted: int) -> dict[int, np.ndarray]:
        """Drop each slot's guesses, and give it so many tokens of its backlog, or with no room skip them."""
        spans = {}
        for slot, count in counts.items():
            backlog = self._backlogs[slot]
            if self.sequences.length(slot) > backlog.known:
                self._allocator.rewind(slot, backlog.known)
            if count:
                spans[slot] = Span(backlog.tokens[:count], hidden=np.array(backlog.rows[:count]))
                del backlog.tokens[:count], backlog.rows[:count]
        results = self._run(spans, wanted)
        for slot in results:
            self._backlogs[slot].known = self.sequences.length(slot)
        return results

    def _run(self, spans: Mapping[int, Span], wanted: int) -> dict[int, np.ndarray]:
        length, reserve = self.sequences.length, self._allocator.reserve
        spans = {slot: span for slot, span in spans.items() if reserve(slot, length(slot) + len(span))}
        return self.sequences.runner.run(spans, dict.fromkeys(spans, wanted)) if spans else {}
