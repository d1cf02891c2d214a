"""A drafter guesses with a small network, one run for each guess, for all the answers at once."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from stages.lib.runtime.scheduling.prefixes import PrefixCache
from stages.lib.runtime.scheduling.scheduler import NO_SLOT, ScheduledRequest
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.spans import Span
from stages.lib.runtime.state.allocator import PrefixKey

Guesses = Mapping[ScheduledRequest, Sequence[int]]


class Drafter(ABC):
    """Has state of its own for each request. A request that it has no room for gets no guesses."""

    def __init__(self, sequences: Sequences) -> None:
        self.sequences, self._allocator = sequences, sequences.allocator
        self._slots: dict[ScheduledRequest, int] = {}

    @abstractmethod
    def logits(self, guesses: Guesses) -> dict[ScheduledRequest, np.ndarray]:
        """Return the logits after each request's tokens and its guesses, or leave the request out.

        A step's first call has no guesses, and each later one has one more for each request that goes on.
        """

    def follow(self, requests: Iterable[ScheduledRequest]) -> None:
        """Take note of a run of the model, once its requests have got their new tokens."""
        return

    def release_ended(self) -> None:
        """Free what is held for the requests that have ended, or have been set aside."""
        for request in [request for request in self._slots if request.slot == NO_SLOT]:
            self._release(request)

    def clear(self) -> None:
        """Forget everything, since a run has failed."""
        self._slots.clear()
        self.sequences.release_all()

    def _release(self, request: ScheduledRequest) -> None:
        if (slot := self._slots.pop(request, None)) is not None:
            self.sequences.release(slot)

    def _free_slots(self) -> list[int]:
        return sorted(set(range(self.sequences.slots)) - {*self._slots.values()})


class DraftModel(Drafter):
    """Runs a smaller model on the same tokens. It reads them only when a guess is wanted of it."""

    def __init__(
        self, sequences: Sequences, vocab_size: int, own_vocab_size: int, turn_ends: Collection[int] = ()
    ) -> None:
        """The two sizes may differ by tokens that only pad a vocabulary."""
        super().__init__(sequences)
        self._vocab_size = min(vocab_size, own_vocab_size)
        self.prefixes = PrefixCache(self._allocator, turn_ends)
        self._known: dict[int, int] = {}
        """How many of each slot's tokens are not guesses."""

    def logits(self, guesses: Guesses) -> dict[ScheduledRequest, np.ndarray]:
        spans, room = {}, self.sequences.chunk_length
        for request, own in guesses.items():
            if room > 0 and (slot := self._slot(request)) is not None:
                span = self._after_guesses(slot, own) if own else self._catching_up(slot, request, room)
                if self._reserve(slot, self.sequences.length(slot) + len(span), request):
                    spans[slot] = span
                    room -= len(span) if len(span) > self.sequences.most_tentative + 1 else 0
        wanted = {slot: int(not span.following) for slot, span in spans.items()}
        results = self.sequences.runner.run(spans, wanted) if spans else {}
        ready = {}
        for request, own in guesses.items():
            if (slot := self._slots.get(request, -1)) in results:
                self._known[slot] = self.sequences.length(slot) - len(own)
                if self._known[slot] == request.length:
                    ready[request] = results[slot][-1, : self._vocab_size]
        return ready

    def _release(self, request: ScheduledRequest) -> None:
        decoding, slot = request.completion.decoding, self._slots.get(request)
        if slot is not None and decoding.reuse_prefix and self._known[slot]:
            self._allocator.rewind(slot, self._known[slot])
            self.prefixes.keep(slot, decoding.prefix_scope)
        super()._release(request)
        self.prefixes.trim()

    def _slot(self, request: ScheduledRequest) -> int | None:
        if request not in self._slots and (free := self._free_slots()):
            decoding = request.completion.decoding
            key = PrefixKey(decoding.prefix_scope, self._allocator.is_long(request.length))
            prefix = np.array(self._tokens(request, 0, request.length - 1 if decoding.reuse_prefix else 0))
            self._slots[request] = slot = self._allocator.start(free, self.prefixes.sources(prefix, key))
            self._known[slot] = self.sequences.length(slot)
        return self._slots.get(request)

    def _tokens(self, request: ScheduledRequest, start: int, stop: int) -> list[int]:
        """Return some of a request's tokens. The draft sees no images, and 0 for a token that it lacks."""
        return [token if token < self._vocab_size else 0 for token in request.tokens(start, stop)]

    def _catching_up(self, slot: int, request: ScheduledRequest, most: int) -> Span:
        """Drop the slot's wrong guesses, and return the next of the tokens that it lacks."""
        start, held = self._known[slot], self._allocator.cursors[slot].keys
        for token in self._tokens(request, start, min(len(held), request.length - 1)):
            if token != held[start]:
                break
            start += 1
        if start < len(held):
            self._allocator.rewind(slot, start)
        self._known[slot], stop = start, min(start + most, request.length)
        return Span(self._tokens(request, start, stop), following=request.length - stop)

    def _after_guesses(self, slot: int, guesses: Sequence[int]) -> Span:
        if self._allocator.is_trimmable(self.sequences.length(slot) + 1):
            return Span([guesses[-1]])
        # Only the tokens of the latest run can be dropped from such state, so that run takes them all.
        self._allocator.rewind(slot, self._known[slot])
        return Span(list(guesses), tentative=len(guesses))

    def _reserve(self, slot: int, length: int, request: ScheduledRequest) -> bool:
        if max(length, request.length) > self.sequences.max_length:
            return False
        while not self._allocator.reserve(slot, length):
            if not self.prefixes.drop_oldest(even_if_shared=True):
                return False
        return True
