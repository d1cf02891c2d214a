"""Guesses with the model's own draft head, which reads the model's final hidden states."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from stages.lib.ir.interface import FINAL_HIDDEN, HEAD_HIDDEN
from stages.lib.ir.paging import SLOTS, SPANS
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.scheduling.scheduler import NO_SLOT, ScheduledRequest
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.session import Session, Tensors
from stages.lib.runtime.spans import Span
from stages.lib.runtime.speculation.drafters import Drafter, Guesses


class HiddenStates:
    """Wraps a paged session, to feed it each slot's hidden states and to keep those that it gives."""

    def __init__(self, session: Session) -> None:
        self._session, self.pools = session, getattr(session, "pools", ())
        self.given: Mapping[int, np.ndarray] = {}
        self.latest: dict[int, tuple[int, np.ndarray]] = {}
        """The position of each slot's latest span, and a row for each of its tokens."""

    def sequences(self, spec: ProgramSpec, budget: int | None = None) -> Sequences:
        """Return sequences that run through this wrapper. They call only `run` of a paged session."""
        session = cast("Session", self)
        return Sequences(spec, session, session, budget)

    def run(self, feeds: Tensors) -> dict[str, np.ndarray]:
        slots = feeds[SLOTS].tolist()
        if self.given:
            feeds = {**feeds, HEAD_HIDDEN: np.concatenate([self.given[slot] for slot in slots])[None]}
        outputs = self._session.run(feeds)
        for slot, (first, count, position, *_) in zip(slots, feeds[SPANS].tolist(), strict=True):
            self.latest[slot] = position, outputs[FINAL_HIDDEN][0, first : first + count].copy()
        return outputs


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

    def __init__(self, sequences: Sequences, own: HiddenStates, models: HiddenStates) -> None:
        """`own` is the session that `sequences` runs, and `models` is the model's."""
        super().__init__(sequences)
        self._own, self._models = own, models
        self._backlogs: dict[int, _Backlog] = {}

    def follow(self, requests: Iterable[ScheduledRequest]) -> None:
        chunk = self.sequences.chunk_length
        self.release_ended()
        for request in requests:
            # Neither an answer's first token nor its last is guessed.
            if request.slot == NO_SLOT or request.completion.max_new_tokens <= 2:
                continue
            position, rows = self._models.latest.pop(request.slot)
            slot = self._slot(request, position)
            backlog, tokens = self._backlogs[slot], request.tokens(position + 1, position + 1 + len(rows))
            backlog.tokens += tokens
            backlog.rows.extend(rows[: len(tokens)])
            backlog.end = position + len(tokens)
            if len(backlog.tokens) > chunk:
                self._read({slot: chunk}, wanted=0)

    def logits(self, guesses: Guesses) -> dict[ScheduledRequest, np.ndarray]:
        slots = {self._slots[request]: request for request in guesses if request in self._slots}
        if any(guesses.values()):
            # A further guess takes the head's own output in place of the model's.
            latest = self._own.latest
            results = self._run({s: ([guesses[r][-1]], latest[s][1][-1:]) for s, r in slots.items()}, 1)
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
        pairs = {}
        for slot, count in counts.items():
            backlog = self._backlogs[slot]
            if self.sequences.length(slot) > backlog.known:
                self._allocator.rewind(slot, backlog.known)
            if count:
                pairs[slot] = backlog.tokens[:count], np.array(backlog.rows[:count])
                del backlog.tokens[:count], backlog.rows[:count]
        results = self._run(pairs, wanted)
        for slot in results:
            self._backlogs[slot].known = self.sequences.length(slot)
        return results

    def _run(self, pairs: Mapping[int, tuple[list[int], np.ndarray]], wanted: int) -> dict[int, np.ndarray]:
        length, reserve = self.sequences.length, self._allocator.reserve
        spans = {s: Span(tokens) for s, (tokens, _) in pairs.items() if reserve(s, length(s) + len(tokens))}
        self._own.given = {slot: rows for slot, (_, rows) in pairs.items()}
        return self.sequences.runner.run(spans, dict.fromkeys(spans, wanted)) if spans else {}
