"""An allocator knows which tokens each slot has, and where their state lies. It touches no tensor.

Where state has to be copied, it only notes a *move*. The runner makes the moves before its next run.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from stages.errors import InputError
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.state.cursor import Cursor
from stages.lib.runtime.state.kinds import Kind

Held = TypeVar("Held")
"""What an allocator records of the place of a snapshot's state."""


class PrefixKey(NamedTuple):
    """What must be equal, besides the tokens, for one request to reuse the state of another."""

    scope: Hashable
    """Who may share the state."""
    is_long: bool
    """Whether LongRoPE rotated the keys by its factors for long sequences."""
    adapter: int = 0


@dataclass(eq=False, frozen=True)
class Snapshot:
    """A sequence as it once was. It can be restored any number of times, until it is dropped."""

    cursor: Cursor = field(repr=False)
    key: PrefixKey | None = None
    """This is None for a snapshot that no request may reuse."""
    is_conversation: bool = False
    """Whether the tokens hold a whole message, and so are likely to be sent again."""

    @property
    def length(self) -> int:
        return self.cursor.length


class Allocator(ABC, Generic[Held]):
    """Keeps account of one sequence in each slot, and of snapshots, within a budget of bytes."""

    takes_tentative = False
    """Whether a state that cannot be rewound keeps tentative tokens apart, so that it can drop them."""
    copies_cheaply = True
    """Whether part of one slot's state can be copied alone. A device moves all of its slots at once."""
    least_shared = 1
    """The fewest tokens that are worth bringing from another slot, or from the host."""

    def __init__(self, spec: ProgramSpec, kinds: Collection[Kind], slots: int, budget: int) -> None:
        assert spec.shapes is not None
        self.kinds, self.slots, self.budget = kinds, slots, budget
        self.rows = min(slots, spec.shapes.rows)
        """The most sequences that run at once. Any further slots only keep snapshots."""
        self.max_length = spec.shapes.ctx_len - 1
        """The most tokens that a slot holds. The last position of the context takes the writes of padding."""
        self.chunk_length = spec.shapes.prefill_seq_len
        self.cursors = [Cursor()] * slots
        self.snapshots: dict[Snapshot, Held] = {}
        """The one that was used longest ago comes first."""
        self.used_bytes = 0
        """The host memory that the slots and the snapshots take together."""
        self.kept_bytes = 0
        """The part of it that only snapshots need."""
        self.original_context = spec.interface.original_context
        self._writable = [0] * slots
        """The length to which each slot can grow with no further bookkeeping."""

    @property
    @abstractmethod
    def capacity(self) -> int:
        """How many tokens fit at once, if no two sequences share any."""

    def is_long(self, length: int) -> bool:
        """Say whether LongRoPE rotates all the tokens of so long a sequence by its other set of factors."""
        return self.original_context is not None and length > self.original_context

    def can_rewind(self, cursor: Cursor, length: int) -> bool:
        """Say whether a sequence can go back to `length` tokens without computing any of them again."""
        count, tentative = cursor.length - length, cursor.tentative * self.takes_tentative
        return not (count and length) or all(k.can_drop(count, cursor.length, tentative) for k in self.kinds)

    def is_trimmable(self, length: int) -> bool:
        """Say whether a sequence of so many tokens can go back to any shorter length."""
        return all(kind.can_drop(length, length, 0) for kind in self.kinds)

    def has_room(self, slot: int, length: int) -> bool:
        """Say whether the slot could grow to this length, if no other grew meanwhile."""
        return True

    def reserve(self, slot: int, length: int) -> bool:
        """Get the slot ready for its next run, which takes it to `length`. Say whether there was room."""
        return length <= self._writable[slot] or self._grow(slot, length)

    def snapshot(self, slot: int, key: PrefixKey | None = None, is_conversation: bool = False) -> Snapshot:
        """Return the slot's sequence as it is now. Nothing is copied until the slot would overwrite it."""
        snapshot = Snapshot(self.cursors[slot], key, is_conversation)
        self.snapshots[snapshot] = self._hold(slot, snapshot)
        self._writable[slot] = 0
        return snapshot

    def blank_snapshot(self, cursor: Cursor, key: PrefixKey) -> Snapshot:
        """Return a snapshot with memory of its own, which the caller fills. `snapshot_bytes` must fit."""
        snapshot = Snapshot(cursor, key, is_conversation=True)
        self._add_blank(snapshot)
        return snapshot

    def restore(self, slot: int, snapshot: Snapshot, length: int) -> None:
        """Replace the slot's sequence with the first `length` tokens of a snapshot from any slot."""
        if snapshot not in self.snapshots:
            raise InputError("This snapshot was dropped, or taken from another program. Take a new one.")
        cursor = self._rewound(snapshot.cursor, length)
        self.rewind(slot, 0)
        self.snapshots[snapshot] = self.snapshots.pop(snapshot)
        if length:
            self._load(slot, snapshot, length)
            self.cursors[slot] = cursor

    def rewind(self, slot: int, length: int) -> None:
        """Keep only the slot's first `length` tokens. With 0, the slot is empty."""
        self.cursors[slot], self._writable[slot] = self._rewound(self.cursors[slot], length), 0

    def clear(self) -> None:
        """Drop every snapshot, and empty every slot."""
        for snapshot in list(self.snapshots):
            self.drop(snapshot)
        for slot in range(self.slots):
            self.rewind(slot, 0)

    @abstractmethod
    def start(self, free: Sequence[int], usable: Mapping[Snapshot, int]) -> int:
        """Return one of the free slots, holding the most tokens that are worth taking from a snapshot.

        `usable` says how many tokens each snapshot could give. The longest idle slot is first in `free`.
        """

    @abstractmethod
    def drop(self, snapshot: Snapshot) -> None:
        """Forget a snapshot, and free the memory that nothing else needs."""

    @abstractmethod
    def takes_memory(self, snapshot: Snapshot) -> bool:
        """Say whether any of the snapshot's state counts in `kept_bytes`."""

    @abstractmethod
    def snapshot_bytes(self, length: int) -> int:
        """Return the memory of a snapshot of so many tokens that shares none."""

    @abstractmethod
    def _add_blank(self, snapshot: Snapshot) -> None:
        """Give a new snapshot memory that nothing else holds, and add it to `snapshots`."""

    @abstractmethod
    def _grow(self, slot: int, length: int) -> bool:
        """Do the bookkeeping of `reserve`, and note how far the slot can then be written."""

    @abstractmethod
    def _hold(self, slot: int, snapshot: Snapshot) -> Held:
        """Make the slot's present state that of a new snapshot too."""

    @abstractmethod
    def _load(self, slot: int, snapshot: Snapshot, length: int) -> None:
        """Give an empty slot the state of the snapshot's first `length` tokens."""

    def _rewound(self, cursor: Cursor, length: int) -> Cursor:
        if not 0 <= length <= cursor.length:
            raise InputError(f"The sequence has {cursor.length} tokens, so it cannot be rewound to {length}.")
        if not self.can_rewind(cursor, length):
            raise InputError("This model has state that cannot be rewound. Restore a snapshot instead.")
        return cursor.rewound(length)
