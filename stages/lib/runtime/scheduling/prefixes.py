"""Starts a request from the longest prefix of it that has been computed before.

A sequence is kept as a snapshot when its request ends, and the least recently used snapshots are dropped to
stay within a limit. Keys and values can be cut back to any prefix. Other state cannot, so it also gets
snapshots at *branches*: the lengths where a later prompt is likely to part from this one.

A *shipped* prefix came with the program. Requests of every scope share it, but only whole, so that none can
learn its text a piece at a time.
"""

from collections.abc import Collection, Hashable, Iterable
from typing import Any

import numpy as np

from stages.errors import InputError
from stages.lib.runtime.state.allocator import Allocator, PrefixKey, Snapshot
from stages.lib.runtime.state.kinds import Full

DEFAULT_SNAPSHOT_LIMIT = 1 << 30
MOST_SNAPSHOTS = 128
SHIPPED = object()
"""The scope of the shipped prefixes."""
REUSE_STEP = 16
"""Inside a message, a prefix is reused in steps of this many tokens, so it cannot be guessed one by one."""
_LONGEST_OPENING = 32
"""A chat template opens the assistant's turn with at most this many tokens."""
_LEAST_BRANCH = 16
"""A guess at a branch costs a run, so it must spare at least this many tokens, or a whole chunk."""


class PrefixCache:
    """Decides which snapshots are taken, reused and dropped."""

    def __init__(self, allocator: Allocator[Any], turn_ends: Collection[int]) -> None:
        """`turn_ends` are the tokens with which a chat template ends a message."""
        self.limit = DEFAULT_SNAPSHOT_LIMIT
        """The most bytes that only snapshots need, apart from the shipped ones."""
        self._allocator, self._turn_ends = allocator, list(turn_ends)

    def sources(self, prefix: np.ndarray, key: PrefixKey) -> dict[Snapshot, int]:
        """Return the snapshots that can supply some of the prefix, and how many tokens each can."""
        usable = {each: self.usable(each.cursor.keys, prefix) for each in self._kept(key)}
        shipped = self._kept(key._replace(scope=SHIPPED))
        usable |= {each: each.length for each in shipped if starts_with(prefix, each.cursor.keys)}
        return {snapshot: length for snapshot, length in usable.items() if length}

    def usable(self, kept: np.ndarray, prefix: np.ndarray) -> int:
        """Return how many tokens of the prefix a snapshot of the `kept` tokens can supply."""
        common = _common_length(kept, prefix)
        if self._allocator.is_trimmable(len(kept)):
            return self._rounded(prefix[:common])
        return common if common == len(kept) else 0

    def branches(
        self, prompt: np.ndarray, key: PrefixKey, start: int, reach: int, upcoming: Iterable[np.ndarray]
    ) -> list[int]:
        """Return the lengths at which a sequence should be kept, while it takes the prompt from `start` on.

        `reach` is the length that the sequence may come to, and `upcoming` has prompts that are waiting.
        """
        allocator, ends = self._allocator, self._message_ends(prompt)
        if allocator.is_trimmable(reach):
            # This snapshot lets others share the prompt while its answer is under way.
            is_cheap = allocator.copies_cheaply or {*allocator.kinds} == {Full()}
            return [len(prompt)] if is_cheap else []
        # A template may rewrite all that follows the last message, as Qwen's does to drop the reasoning.
        last = ends[-1] if ends and len(prompt) - ends[-1] <= _LONGEST_OPENING else len(prompt)
        lengths = [last] if last > start and (ends or allocator.copies_cheaply) else []
        # The first message is often a system prompt, and a prefix that two prompts share may get a third.
        known = max((_common_length(each.cursor.keys, prompt[:-1]) for each in self._kept(key)), default=0)
        awaited = max((_common_length(other[:-1], prompt) for other in upcoming), default=0)
        least = min(_LEAST_BRANCH, allocator.chunk_length)
        for guess in sorted([*ends[:1], self._rounded(prompt[:known]), self._rounded(prompt[:awaited])]):
            if guess - max(length for length in (0, start, *lengths) if length <= guess) >= least:
                lengths.append(guess)
        shortest = max(start + 1, 0 if allocator.copies_cheaply else allocator.chunk_length)
        return sorted(length for length in lengths if length >= shortest)

    def keep(self, slot: int, scope: Hashable) -> None:
        """Take a snapshot of the slot, in place of those that could supply no more than it."""
        allocator, cursor = self._allocator, self._allocator.cursors[slot]
        key, is_trimmable = (
            PrefixKey(scope, allocator.is_long(cursor.run_for), cursor.adapter),
            allocator.is_trimmable(cursor.length),
        )
        earlier = self._kept(key)
        allocator.snapshot(slot, key, is_conversation=bool(self._message_ends(cursor.keys)))
        for each in earlier:
            if (is_trimmable or each.length == cursor.length) and cursor.history.startswith(
                each.cursor.history
            ):
                allocator.drop(each)
        if len(allocator.snapshots) > MOST_SNAPSHOTS + allocator.slots:
            self.drop_oldest(even_if_shared=True)

    def drop_oldest(self, *, even_if_shared: bool = False) -> bool:
        """Drop the least recently used snapshot that takes memory of its own. Say whether there was one.

        With `even_if_shared`, one whose state a slot has too may go, which spares that slot a copy. The
        shipped ones go last.
        """
        kept = sorted((snapshot for snapshot in self._allocator.snapshots if snapshot.key), key=_is_shipped)
        oldest = next(
            filter(self._allocator.takes_memory, kept), kept[0] if kept and even_if_shared else None
        )
        if oldest is not None:
            self._allocator.drop(oldest)
        return oldest is not None

    def trim(self) -> None:
        """Drop snapshots until they are within their limit, and all state is within its budget."""
        allocator = self._allocator
        while (self._is_over_limit() or allocator.used_bytes > allocator.budget) and self.drop_oldest():
            pass

    def set_limit(self, limit: int) -> None:
        """Change the limit, and drop the snapshots that exceed it."""
        if not isinstance(limit, int) or limit < 0:
            raise InputError(f"snapshot_limit is {limit!r}. Give a whole number of bytes, or 0 for none.")
        self.limit = limit
        self.trim()

    def _is_over_limit(self) -> bool:
        allocator = self._allocator
        excess, shipped = allocator.kept_bytes - self.limit, filter(_is_shipped, allocator.snapshots)
        return excess > 0 and excess > sum(allocator.snapshot_bytes(each.length) for each in shipped)

    def _kept(self, key: PrefixKey) -> list[Snapshot]:
        return [snapshot for snapshot in self._allocator.snapshots if snapshot.key == key]

    def _message_ends(self, keys: np.ndarray) -> list[int]:
        return [int(at) + 1 for at in np.flatnonzero(np.isin(keys, self._turn_ends))]

    def _rounded(self, keys: np.ndarray) -> int:
        """Return how many of the tokens make up whole messages, and whole steps of the next message.

        Steps count from the message's start, so that text in another message cannot move their edges.
        """
        start = max(self._message_ends(keys), default=0) if len(keys) else 0
        return len(keys) - (len(keys) - start) % REUSE_STEP


def starts_with(keys: np.ndarray, start: np.ndarray) -> bool:
    return np.array_equal(keys[: len(start)], start)


def _is_shipped(snapshot: Snapshot) -> bool:
    return snapshot.key is not None and snapshot.key.scope is SHIPPED


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    if not (length := min(len(first), len(second))):
        return 0
    differs = first[:length] != second[:length]
    at = int(differs.argmax())
    return at if differs[at] else length
