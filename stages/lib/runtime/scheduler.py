"""Decides what a language program runs next, for every target and mode.

Calls take turns for the free slots. A step either prefills a chunk or decodes one token of every answer, and
between steps requests join and leave.
"""

from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from time import perf_counter

import numpy as np

from stages.lib.runtime.completion import Completion, Update
from stages.lib.runtime.prefixes import PrefixCache
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.spans import Span

MOST_SCORED = 128
"""A prompt whose log-probabilities are wanted goes in pieces of this many tokens, each a whole vocabulary."""
_SPLIT_CHUNKS = 8
"""Where prefill and decode are two programs, they take turns only after this many chunks."""
_LOOK_AHEAD = 16
"""This many waiting prompts are searched for a prefix that they share with the one that starts."""
_PADDING_PER_SWAP = 8
"""Swapping two slots costs about as much as this many rows of padding."""


@dataclass(eq=False)
class _Entry:
    completion: Completion
    call: object
    """This is shared by the completions that were submitted together."""
    branches: Sequence[int] = ()
    """The lengths at which the prompt's state is to be saved."""


class Scheduler:
    """Serves completions, one step at a time. It belongs to one thread, which `Worker` provides."""

    def __init__(self, sequences: Sequences, turn_ends: Collection[int] = ()) -> None:
        self.prefixes = PrefixCache(sequences, turn_ends)
        self.prefills_singly = sequences.prefills_singly or sequences.skips_idle_slots
        """Whether prompts take turns. They go together only where a run pays for every slot anyway."""
        self._sequences = sequences
        self._waiting: deque[_Entry] = deque()
        self._last_admitted: object = None
        """The call that got a slot last."""
        self._prefilling: dict[int, _Entry] = {}
        self._decoding: dict[int, _Entry] = {}
        self._turn = sequences.chunk_length * (_SPLIT_CHUNKS if sequences.is_split else 1)
        self._prefilled = 0
        """The tokens since the last decode step. Once they make a turn, other calls' answers get a step."""
        self._padded = 0
        """The idle rows that decode steps have run since the answers' slots were last consecutive."""
        self._decode_s = 0.0

    @property
    def running(self) -> int:
        """The number of completions that have a slot."""
        return len(self._prefilling) + len(self._decoding)

    @property
    def waiting(self) -> int:
        """The number of completions that have none yet."""
        return len(self._waiting)

    def add(self, completions: Sequence[Completion]) -> None:
        """Queue completions, each of which must fit a slot."""
        call = object()
        self._waiting.extend(_Entry(completion, call) for completion in completions)

    def cancel(self, completion: Completion) -> None:
        """End a completion, and free its slot or its place in the queue."""
        if completion.finish_reason is not None:
            return
        running = self._prefilling | self._decoding
        slot = next((slot for slot, entry in running.items() if entry.completion is completion), None)
        if slot is None:
            self._waiting.remove(next(entry for entry in self._waiting if entry.completion is completion))
        else:
            self._free(slot)
        completion.report(Update(completion.index, None, "", None, "cancelled"))

    def abort(self, error: BaseException, *, waiting_too: bool = False) -> None:
        """Fail the running completions, and forget all that was computed."""
        entries = [*self._prefilling.values(), *self._decoding.values()]
        self._prefilling, self._decoding = {}, {}
        if waiting_too:
            entries += self._waiting
            self._waiting.clear()
        try:
            self.prefixes.clear()
        finally:
            for entry in entries:
                _fail(entry.completion, error)

    def step(self) -> None:
        """Do the next piece of work. A run that fails ends the running completions, but not the queue."""
        try:
            self._admit()
            if self._prefilling and not (self._prefilled >= self._turn and self._holds_up_others()):
                self._prefill()
            elif self._decoding:
                self._decode()
        except Exception as error:
            self.abort(error, waiting_too=not self.running)

    def _holds_up_others(self) -> bool:
        """Say whether another call has answers under way. A call's own are decoded together, after it."""
        calls = [entry.call for entry in self._prefilling.values()]
        return any(entry.call not in calls for entry in self._decoding.values())

    def _admit(self) -> None:
        """Give out free slots. A prompt that waits for its turn can reuse what the one before it computes."""
        slots = self._sequences.slots
        while self._waiting and self.running < slots and not (self._prefilling and self.prefills_singly):
            entry = self._next_in_turn()
            completion, keys = entry.completion, entry.completion.prompt.keys
            decoding = completion.decoding
            # The last token is always run, for its logits.
            reusable = keys[: -1 if decoding.reuse_prefix and decoding.prompt_logprobs is None else 0]
            free = {*range(slots)} - {*self._prefilling, *self._decoding}
            slot = self.prefixes.claim(reusable, free, decoding.prefix_scope)
            self._waiting.remove(entry)
            self._prefilling[slot], self._last_admitted = entry, entry.call
            completion.cached_tokens = self._sequences.length(slot)
            if decoding.reuse_prefix:
                upcoming = (
                    each.completion.prompt.keys
                    for each in islice(self._waiting, _LOOK_AHEAD)
                    if each.completion.decoding.prefix_scope == decoding.prefix_scope
                )
                reach = len(keys) + completion.max_new_tokens - 1
                entry.branches = self.prefixes.branches(slot, keys, reach, upcoming)

    def _next_in_turn(self) -> _Entry:
        """Return the first waiting entry of the call that has the fewest slots."""
        held = Counter(entry.call for entry in (self._prefilling | self._decoding).values())
        return min(self._waiting, key=lambda entry: (held[entry.call], entry.call is self._last_admitted))

    def _prefill(self) -> None:
        sequences = self._sequences
        scores = any(e.completion.decoding.prompt_logprobs is not None for e in self._prefilling.values())
        most = min(self._turn, MOST_SCORED) if scores else self._turn
        pieces = {slot: self._next_piece(slot, entry, most) for slot, entry in self._prefilling.items()}
        longest = max(map(len, pieces.values()))
        self._prefilled += max(longest, sequences.chunk_length) if sequences.has_static_shapes else longest
        for slot, logits in sequences.extend(pieces, "all" if scores else "last").items():
            entry, length = self._prefilling[slot], sequences.length(slot)
            if length in entry.branches:
                self.prefixes.save(slot)
            if length == len(entry.completion.prompt):
                self._decoding[slot] = self._prefilling.pop(slot)
                entry.completion.decode_clock = [self._decode_s] * 2
            self._deliver(slot, entry.completion, logits)

    def _next_piece(self, slot: int, entry: _Entry, most: int) -> Span:
        start = self._sequences.length(slot)
        stop = next((length for length in entry.branches if length > start), None)
        return next(entry.completion.prompt[start:stop].chunks(most))

    def _decode(self) -> None:
        started, self._prefilled = perf_counter(), 0
        if self._sequences.skips_idle_slots:
            self._close_gaps()
        entries = self._decoding
        spans = {slot: Span(entry.completion.token_ids[-1:]) for slot, entry in entries.items()}
        results = self._sequences.step(spans)
        updates = {slot: _advance(entries[slot].completion, logits[-1]) for slot, logits in results.items()}
        self._decode_s += perf_counter() - started
        for slot, update in updates.items():
            completion = entries[slot].completion
            completion.decode_clock[1] = self._decode_s
            self._report(slot, completion, update)

    def _close_gaps(self) -> None:
        """Move answers next to each other, once the idle slots between them have cost as much as that."""
        first, last = min(self._decoding), max(self._decoding)
        gaps = last - first + 1 - len(self._decoding)
        self._padded = self._padded + gaps if gaps else 0
        if self._padded >= _PADDING_PER_SWAP:
            self._padded = 0
            gap = next(slot for slot in range(first, last) if slot not in self._decoding)
            self.prefixes.swap(gap, last)
            self._decoding[gap] = self._decoding.pop(last)
            if gap in self._prefilling:
                self._prefilling[last] = self._prefilling.pop(gap)

    def _deliver(self, slot: int, completion: Completion, logits: np.ndarray) -> None:
        """Give a completion the logits of a piece of its prompt."""
        try:
            if completion.decoding.prompt_logprobs is not None:
                completion.score_prompt(logits)
        except Exception as error:
            completion.error = error
            self._report(slot, completion, None)
        else:
            if slot in self._decoding:
                self._report(slot, completion, _advance(completion, logits[-1]))

    def _report(self, slot: int, completion: Completion, update: Update | None) -> None:
        """Pass an update on, or the completion's error. An answer's slot is free before its end is known."""
        if update is not None:
            if update.finish_reason is not None:
                self._free(slot)
            completion.report(update)
        if completion.error is not None and completion.finish_reason is None:
            self._free(slot)
            self._sequences.release(slot)
            _fail(completion, completion.error)

    def _free(self, slot: int) -> None:
        entry = self._decoding.pop(slot, None) or self._prefilling.pop(slot)
        self.prefixes.leave(slot)
        if not entry.completion.decoding.reuse_prefix:
            self._sequences.release(slot)


def _advance(completion: Completion, logits: np.ndarray) -> Update | None:
    """Return the completion's next update, or None if it fails. That is no fault of the others."""
    try:
        return completion.advance(logits)
    except Exception as error:
        completion.error = error
        return None


def _fail(completion: Completion, error: BaseException) -> None:
    completion.error = error
    completion.report(Update(completion.index, None, "", None, "error"))
