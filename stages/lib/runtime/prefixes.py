"""Starts a prompt from the longest prefix of it that has been computed before.

A sequence stays in its slot when its request ends. If another takes the slot, the sequence becomes a
snapshot, and the least recently used snapshots are dropped to stay within a limit. Keys and values can be
cut back to any prefix. Other state cannot, so it gets snapshots where a later prompt is likely to branch off.
"""

from collections.abc import Collection, Iterable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from stages.errors import InputError
from stages.lib.runtime.cursor import Cursor
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.snapshots import Snapshot, footprint

DEFAULT_SNAPSHOT_LIMIT = 1 << 30
MOST_SNAPSHOTS = 128
PAGE = 16
"""Inside a message, a prefix is reused in steps of this many tokens. So it cannot be guessed one by one."""
_LONGEST_OPENING = 32
"""A chat template opens the assistant's turn with at most this many tokens."""
_LEAST_BRANCH = 16
"""A guess at a branch costs a run, so it must spare at least this many tokens, or a whole chunk."""
_COPIES_PER_PREFILL = 8
"""It is taken to pay to copy the state of this many tokens, for each that need not be computed again."""


class PrefixCache:
    """Chooses each prompt's slot, and keeps the snapshots."""

    def __init__(self, sequences: Sequences, turn_ends: Collection[int]) -> None:
        """`turn_ends` are the tokens with which a chat template ends a message."""
        self.limit = DEFAULT_SNAPSHOT_LIMIT
        """The most bytes that the snapshots take."""
        self.nbytes = 0
        self._sequences, self._turn_ends = sequences, list(turn_ends)
        self._saved: list[Snapshot] = []
        """The least recently used comes first."""
        self._scopes: WeakKeyDictionary[Snapshot, str] = WeakKeyDictionary()
        self._slot_scopes = [""] * sequences.slots
        self._order = list(range(sequences.slots))
        """The slots. The one whose request ended longest ago comes first."""
        self._least_saved = self._least_copied = 1
        """The fewest tokens that are worth a snapshot, and that are worth copying their keys and values."""
        if not sequences.state_on_host:
            whole = sequences.slots * sequences.max_length
            self._least_saved = sequences.chunk_length
            self._least_copied = max(self._least_saved, whole // _COPIES_PER_PREFILL)

    def claim(self, prefix: np.ndarray, free: Collection[int], scope: str) -> int:
        """Return one of the free slots, holding as much of the prefix as can be had without computing."""
        sequences = self._sequences
        saved = {snapshot: self._usable(snapshot.cursor, prefix) for snapshot in self._saved_in(scope)}
        held = [
            self._usable(sequences.cursor(slot), prefix, grows=slot not in free) if own == scope else 0
            for slot, own in enumerate(self._slot_scopes)
        ]
        slot = self._choose(free, prefix, held, saved)
        source, length = self._best_source(slot, held, saved)
        del saved  # A snapshot that is dropped must die, or its keys and values would still be copied.
        in_place = source is None or sequences.holds(slot, source)
        if self._is_worth_saving(slot, prefix):
            self.save(slot)
        self._vacate(slot, length if in_place else 0)
        if source is None:
            sequences.rewind(slot, length)
        else:
            sequences.restore(slot, source, length)
        self._slot_scopes[slot] = scope
        return slot

    def leave(self, slot: int) -> None:
        """Note that the slot's request has ended."""
        self._order.remove(slot)
        self._order.append(slot)

    def swap(self, first: int, second: int) -> None:
        """Exchange the sequences of two slots."""
        self._sequences.swap(first, second)
        scopes = self._slot_scopes
        scopes[first], scopes[second] = scopes[second], scopes[first]
        self._order = [{first: second, second: first}.get(slot, slot) for slot in self._order]

    def branches(
        self, slot: int, prompt: np.ndarray, reach: int, upcoming: Iterable[np.ndarray]
    ) -> list[int]:
        """Return the lengths at which the slot should be saved while it takes the rest of this prompt.

        `reach` is the length that the sequence may come to, and `upcoming` has prompts that are waiting.
        """
        sequences = self._sequences
        if reach <= sequences.rewind_limit:
            return []
        start = sequences.length(slot)
        ends = (np.flatnonzero(np.isin(prompt, self._turn_ends)) + 1).tolist()
        # A template may rewrite all that follows the last message, as Qwen's does to drop the reasoning.
        last = ends[-1] if ends and len(prompt) - ends[-1] <= _LONGEST_OPENING else len(prompt)
        lengths = [last] if last > start and self._may_return(prompt) else []
        # The first message is often a system prompt, and a prefix that two prompts share may get a third.
        scope = self._slot_scopes[slot]
        cursors = [sequences.cursor(other) for other, own in enumerate(self._slot_scopes) if own == scope]
        cursors += [each.cursor for each in self._saved_in(scope)]
        known = max(_common_length(cursor.keys, prompt[:-1]) for cursor in cursors)
        awaited = max((_common_length(other[:-1], prompt) for other in upcoming), default=0)
        least = min(_LEAST_BRANCH, sequences.chunk_length)
        for guess in sorted([*ends[:1], self._whole(prompt[:known]), self._whole(prompt[:awaited])]):
            if guess - max(length for length in (0, start, *lengths) if length <= guess) >= least:
                lengths.append(guess)
        return sorted(length for length in lengths if length > start and length >= self._least_saved)

    def save(self, slot: int) -> None:
        """Keep a snapshot of the slot, unless another one serves as well or it could never fit."""
        cursor = self._sequences.cursor(slot)
        if self._sequences.snapshot_bytes(cursor.length) > self.limit:
            return
        peers = self._saved_in(scope := self._slot_scopes[slot])
        if (equal := next((each for each in peers if self._covers(each.cursor, cursor)), None)) is None:
            self._saved = [s for s in self._saved if not (s in peers and self._covers(cursor, s.cursor))]
            del peers
            self._make_room(self._sequences.snapshot_bytes(0), count=1)
            self._saved.append(self._sequences.snapshot(slot))
            self._scopes[self._saved[-1]] = scope
            self._make_room()
        else:
            self._touch(equal)

    def set_limit(self, limit: int) -> None:
        """Change the limit, and drop the snapshots that exceed it."""
        if not isinstance(limit, int) or limit < 0:
            raise InputError(f"snapshot_limit is {limit!r}. Give a whole number of bytes, or 0 for none.")
        self.limit = limit
        self._make_room()

    def clear(self) -> None:
        """Drop every snapshot, and empty every slot."""
        self._saved, self.nbytes = [], 0
        self._sequences.release_all()

    def _choose(
        self, free: Collection[int], prefix: np.ndarray, held: Sequence[int], saved: dict[Snapshot, int]
    ) -> int:
        """Return the slot that the prefix continues, or else an empty one, or else the longest idle."""

        def merit(slot: int) -> tuple[int, bool]:
            resident = (length for each, length in saved.items() if length and sequences.holds(slot, each))
            length = max([held[slot], *resident])
            # A slot that would lose much is left alone, unless what it shares cannot be copied from it.
            continues = not self._loses_much(slot, prefix) or self._least_saved <= length < self._least_copied
            return length if continues else 0, not sequences.length(slot)

        sequences = self._sequences
        return max((slot for slot in self._order if slot in free), key=merit)

    def _best_source(
        self, slot: int, held: Sequence[int], saved: dict[Snapshot, int]
    ) -> tuple[Snapshot | None, int]:
        """Return what to restore into the slot, or None to go on from its own tokens, and how many count."""
        source, length = None, held[slot]
        for snapshot, usable in saved.items():
            if usable > length and self._sequences.holds(slot, snapshot):
                source, length = snapshot, usable
        if (most := max([*held, *saved.values()])) >= length + self._least_copied:
            if most in held:
                return self._sequences.snapshot(held.index(most)), most
            source, length = max(saved, key=saved.__getitem__), most
        if source is not None:
            self._touch(source)
        return source, length

    def _saved_in(self, scope: str) -> list[Snapshot]:
        return [snapshot for snapshot in self._saved if self._scopes[snapshot] == scope]

    def _whole(self, keys: np.ndarray) -> int:
        """Return how many of the tokens make up whole messages, and whole pages of the next message.

        Pages count from the message's start, so that text in another message cannot move their edges.
        """
        start = int(np.flatnonzero(np.isin(keys, self._turn_ends)).max(initial=-1)) + 1
        return len(keys) - (len(keys) - start) % PAGE

    def _usable(self, cursor: Cursor, prefix: np.ndarray, *, grows: bool = False) -> int:
        """Return how many tokens of the prefix a sequence can supply."""
        common = _common_length(cursor.keys, prefix)
        if cursor.length <= self._sequences.rewind_limit:
            return self._whole(prefix[:common])
        return common if cursor.length == (self._whole(prefix[:common]) if grows else common) else 0

    def _covers(self, longer: Cursor, shorter: Cursor) -> bool:
        reaches = longer.length == shorter.length or longer.length <= self._sequences.rewind_limit
        return reaches and longer.history.startswith(shorter.history)

    def _loses_much(self, slot: int, prefix: np.ndarray) -> bool:
        cursor = self._sequences.cursor(slot)
        return (cursor.length - _common_length(cursor.keys, prefix)) * _COPIES_PER_PREFILL > cursor.length

    def _is_worth_saving(self, slot: int, prefix: np.ndarray) -> bool:
        keys = self._sequences.cursor(slot).keys
        return len(keys) >= self._least_copied and self._loses_much(slot, prefix) and self._may_return(keys)

    def _may_return(self, keys: np.ndarray) -> bool:
        """Say whether to save a sequence on the chance. From a device, only a conversation is worth it."""
        return self._sequences.state_on_host or bool(np.isin(keys, self._turn_ends).any())

    def _vacate(self, slot: int, position: int) -> None:
        """Copy or drop the snapshots whose keys and values lie in the slot past this position."""
        sequences = self._sequences

        def needs_copy(snapshot: Snapshot) -> bool:
            in_the_way = snapshot.length > position and sequences.holds(slot, snapshot)
            return in_the_way and snapshot.keys_and_values is None

        self._saved = [s for s in self._saved if s.length >= self._least_copied or not needs_copy(s)]
        longest = max((snapshot.length for snapshot in self._saved if needs_copy(snapshot)), default=0)
        self._make_room(sequences.snapshot_bytes(longest) - sequences.snapshot_bytes(0))
        sequences.vacate(slot, position)
        self._make_room()

    def _make_room(self, nbytes: int = 0, count: int = 0) -> None:
        """Drop the least recently used snapshots, until so many more bytes and snapshots would fit."""
        del self._saved[: max(len(self._saved) + count - MOST_SNAPSHOTS, 0)]
        while (taken := footprint(self._saved)) + nbytes > self.limit and self._saved:
            del self._saved[0]
        self.nbytes = taken

    def _touch(self, snapshot: Snapshot) -> None:
        self._saved.remove(snapshot)
        self._saved.append(snapshot)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    if not (length := min(len(first), len(second))):
        return 0
    differs = first[:length] != second[:length]
    at = int(differs.argmax())
    return at if differs[at] else length
