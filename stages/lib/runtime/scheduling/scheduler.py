"""Decides how many tokens of which requests run next. It touches no tensor, and knows nothing of the device.

A request has tokens that are known, and a slot that has computed some of them. Each step lets the slots catch
up. So a chunk of a prompt, a decoded token and a request that is resumed differ only in their count.
"""

from collections import deque
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from time import monotonic
from typing import Any

import numpy as np

from stages.lib.runtime.completion import Completion
from stages.lib.runtime.runners.runner import StepLimits
from stages.lib.runtime.scheduling.prefixes import PrefixCache, starts_with
from stages.lib.runtime.state.allocator import Allocator, PrefixKey

NO_SLOT = -1
MOST_SCORED = 128
"""A prompt whose log-probabilities are wanted goes in pieces of this many tokens, each a whole vocabulary."""
_LOOK_AHEAD = 16
"""This many waiting prompts are searched for a prefix that they share with the one that starts."""


@dataclass(eq=False, slots=True)
class Call:
    """Counts the requests that were submitted together."""

    waiting: int
    running: int = 0


@dataclass(eq=False, slots=True)
class ScheduledRequest:
    """A completion, with what the scheduler knows of it."""

    completion: Completion
    call: Call
    prompt_length: int
    slot: int = NO_SLOT
    has_started: bool = False
    branches: list[int] = field(default_factory=list)
    """The lengths at which the sequence is still to be kept for other requests."""

    @property
    def length(self) -> int:
        """The number of tokens that are known: those of the prompt, and of the answer so far."""
        return self.prompt_length + len(self.completion.token_ids)

    @property
    def keys(self) -> np.ndarray:
        return np.concatenate([self.completion.prompt.keys, np.array(self.completion.token_ids, np.int64)])

    @property
    def reusable(self) -> np.ndarray:
        """The keys of the tokens whose state it may take from a snapshot. The last is run for its logits."""
        return self.keys[: -1 if self.completion.decoding.reuse_prefix and not self.is_being_scored else 0]

    def tokens(self, start: int, stop: int) -> list[int]:
        """Return the ids of those tokens between two positions that are known."""
        asked = self.prompt_length
        answer = self.completion.token_ids[max(start - asked, 0) : max(stop - asked, 0)]
        return [*map(int, self.completion.prompt.token_ids[start:stop]), *answer]

    @property
    def is_being_scored(self) -> bool:
        """Whether the logits after some of the prompt's tokens are still wanted."""
        wanted = self.completion.decoding.prompt_logprobs is not None
        return wanted and len(self.completion.prompt_logprobs) < self.prompt_length - 1


Step = dict[ScheduledRequest, int]
"""How many tokens each request's slot takes next."""


class RequestScheduler:
    """Admits a request when its state fits, and never ends one for lack of room.

    When memory runs short, kept prefixes go first. Then a request is *set aside*: it waits again, and later
    computes the tokens that it has lost.
    """

    def __init__(
        self, allocator: Allocator[Any], limits: StepLimits, turn_ends: Collection[int] = ()
    ) -> None:
        self.prefixes = PrefixCache(allocator, turn_ends)
        self.waiting: deque[ScheduledRequest] = deque()
        self.running: list[ScheduledRequest] = []
        """The requests that have a slot, in the order in which they got it."""
        self._allocator, self._limits = allocator, limits
        self._free = list(range(allocator.slots))
        """The one that has been idle for longest comes first."""
        self._last_admitted: Call | None = None
        """The call that got a slot last."""
        self._is_full = False
        """Whether the next request did not fit, and none has come or gone since."""
        self._step: Step = {}

    def add(self, completions: Sequence[Completion]) -> None:
        """Queue the completions of one call, each of which must fit a slot."""
        cursors, snapshots = self._allocator.cursors, self._allocator.snapshots
        if not self.running and (any(each.length for each in cursors) or not all(s.key for s in snapshots)):
            self._allocator.clear()  # A caller has driven the slots itself.
        call, self._is_full = Call(len(completions)), False
        self.waiting.extend(
            ScheduledRequest(completion, call, len(completion.prompt)) for completion in completions
        )

    def schedule(self) -> Step:
        """Return the next step. The allocator has reserved its state."""
        self._step = step = {}
        allocator, behind = self._allocator, []
        for request in self.running.copy():
            if request.slot == NO_SLOT:
                continue
            if request.branches or allocator.original_context:
                self._prepare(request)
            length = allocator.cursors[request.slot].length + 1
            if length != request.length or length <= request.prompt_length:
                behind.append(request)
            elif allocator.reserve(request.slot, length) or self._make_room(request, length):
                step[request] = 1
        if behind or (self.waiting and not self._is_full):
            self._add_prompts(behind)
        self.prefixes.trim()
        return step

    def remove(self, request: ScheduledRequest, *, keep: bool = True) -> None:
        """Free a request's slot or its place in the queue. With `keep`, others may reuse what it computed."""
        self._is_full = False
        if (slot := request.slot) == NO_SLOT:
            self.waiting.remove(request)
            request.call.waiting -= 1
            return
        if keep:
            self._keep(request, request.completion.decoding.prefix_scope)
        self._allocator.rewind(slot, 0)
        self.prefixes.trim()
        self.running.remove(request)
        self._free.append(slot)
        request.slot = NO_SLOT
        request.call.running -= 1

    def rewind(self, request: ScheduledRequest, length: int) -> None:
        """Make a request's slot forget all after `length`. If its state cannot, the request starts again."""
        if self._allocator.can_rewind(self._allocator.cursors[request.slot], length):
            self._allocator.rewind(request.slot, length)
        else:
            self._set_aside(request, keep=False)

    def awaits(self, prefix: np.ndarray, key: PrefixKey) -> bool:
        """Say whether a request that may soon get a slot would gain by a snapshot that every scope shares."""
        for request in islice(self.waiting, _LOOK_AHEAD) if self._has_free_row and not self._is_full else ():
            own, reusable = self._key(request), request.reusable
            suits = own._replace(scope=key.scope) == key and starts_with(reusable, prefix)
            if suits and max(self.prefixes.sources(reusable, own).values(), default=0) < len(prefix):
                return True
        return False

    @property
    def _has_free_row(self) -> bool:
        return len(self.running) < self._allocator.rows

    def _computed(self, request: ScheduledRequest) -> int:
        return self._allocator.cursors[request.slot].length

    def _key(self, request: ScheduledRequest) -> PrefixKey:
        completion, is_long = request.completion, self._allocator.is_long(request.length)
        return PrefixKey(completion.decoding.prefix_scope, is_long, completion.prompt.adapter)

    def _keep(self, request: ScheduledRequest, scope: Hashable) -> None:
        if request.completion.decoding.reuse_prefix and self._computed(request):
            self.prefixes.keep(request.slot, scope)

    def _prepare(self, request: ScheduledRequest) -> None:
        """Keep a sequence that has reached a branch, and empty one whose keys LongRoPE now rotates anew."""
        allocator, cursor = self._allocator, self._allocator.cursors[request.slot]
        if request.branches and request.branches[0] <= cursor.length:
            del request.branches[0]
            self._keep(request, request.completion.decoding.prefix_scope)
        if cursor.length and allocator.is_long(cursor.run_for) != allocator.is_long(request.length):
            allocator.rewind(request.slot, 0)

    def _add_prompts(self, behind: list[ScheduledRequest]) -> None:
        """Share the step's tokens out: to the requests that are behind, and then to those that wait."""
        limits, step, answers = self._limits, self._step, list(self._step)
        answered, spent = {request.call for request in answers}, 0
        unserved = (request for request in behind if request.slot != NO_SLOT)
        while request := next(unserved, None) or self._next_in_turn():
            delays_answers = bool(answered - {request.call})
            room = (limits.beside_answers if delays_answers else limits.in_all) - spent
            if not spent and request.length <= limits.per_prompt:
                room = limits.per_prompt  # Cutting a short prompt would read a mixture's experts again.
            if room <= 0 or (request.slot == NO_SLOT and not self._admit(request)):
                break
            start = self._computed(request)
            ends = (*request.branches, request.prompt_length, request.length)
            most = min(room, limits.per_prompt, MOST_SCORED if request.is_being_scored else room)
            left = min(end - start for end in ends if end > start)
            uncut = request.completion.prompt.uncut
            count, longer = (
                uncut(start + min(size, left)) - start for size in (most, max(limits.alone, most))
            )
            may_grow = longer > count and not (spent or delays_answers or request.is_being_scored)
            if may_grow and self._allocator.reserve(request.slot, start + longer):
                count = longer
            elif not self._make_room(request, start + count):
                break
            step[request] = count
            spent += count + -count % limits.padded_to
        # A call's own answers are decoded together, after its prompts.
        if answered <= {request.call for request in step.keys() - answers}:
            for request in answers:
                step.pop(request, None)

    def _next_in_turn(self) -> ScheduledRequest | None:
        """Return the first waiting request of the call that has the fewest slots."""
        if self._is_full or not self.waiting:
            return None
        if self.waiting[0].call.waiting == len(self.waiting):
            return self.waiting[0]
        return min(self.waiting, key=lambda each: (each.call.running, each.call is self._last_admitted))

    def _admit(self, request: ScheduledRequest) -> bool:
        """Give the request a slot that holds its longest kept prefix, if the rest of it fits."""
        completion, keys, key = request.completion, request.keys, self._key(request)
        if self._is_being_computed(reusable := request.reusable, key):
            return False
        while (slot := self._slot_for(request, reusable)) is None:
            if request.call.running or (last := self._last_of_largest_call()).call.running == 1:
                self._is_full = True
                return False
            self._set_aside(last)  # No call keeps another from having one slot.
        self.remove(request)
        self._free.remove(slot)
        self.running.append(request)
        request.call.running += 1
        request.slot, request.branches, self._last_admitted = slot, [], request.call
        if not request.has_started:
            request.has_started, completion.cached_tokens = True, self._computed(request)
            completion.started_at = monotonic()
        if completion.decoding.reuse_prefix and not completion.token_ids:
            upcoming = (each.keys for each in islice(self.waiting, _LOOK_AHEAD) if self._key(each) == key)
            reach = len(keys) + completion.max_new_tokens - 1
            request.branches = self.prefixes.branches(keys, key, self._computed(request), reach, upcoming)
        return True

    def _is_being_computed(self, prefix: np.ndarray, key: PrefixKey) -> bool:
        """Say whether a running request is about to keep more of the prefix, so that waiting saves work."""
        coming = [
            self.prefixes.usable(other.completion.prompt.keys[:branch], prefix)
            for other in self.running
            for branch in other.branches
            if self._key(other) == key
        ]
        kept = self.prefixes.sources(prefix, key).values() if any(coming) else ()
        return max(coming, default=0) >= max(kept, default=0) + self._allocator.least_shared

    def _slot_for(self, request: ScheduledRequest, prefix: np.ndarray) -> int | None:
        if not self._has_free_row:
            return None
        key, sources = self._key(request), self.prefixes.sources
        usable = sources(prefix, key) | sources(prefix, key._replace(scope=request.call))
        slot = self._allocator.start(self._free, usable)
        while not self._allocator.has_room(slot, request.length):
            if not self.prefixes.drop_oldest(even_if_shared=not self.running):
                self._allocator.rewind(slot, 0)
                return None
        return slot

    def _make_room(self, request: ScheduledRequest, length: int) -> bool:
        """Reserve state for a running request, and say whether it was not itself set aside for that."""
        while request.slot != NO_SLOT and not self._allocator.reserve(request.slot, length):
            if not self.prefixes.drop_oldest(even_if_shared=True):
                self._set_aside(self._last_of_largest_call())
                self._is_full = True
        return request.slot != NO_SLOT

    def _last_of_largest_call(self) -> ScheduledRequest:
        """Return the request to set aside. It is never the oldest of several, so that one always goes on."""
        return max(reversed(self.running), key=lambda request: request.call.running)

    def _set_aside(self, request: ScheduledRequest, *, keep: bool = True) -> None:
        if keep:  # Another client can choose where this cuts the sequence, so only its own call may reuse it.
            self._keep(request, scope=request.call)
        self._step.pop(request, None)
        self.remove(request, keep=False)
        self.waiting.appendleft(request)
        request.call.waiting += 1
