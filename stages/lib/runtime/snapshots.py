"""Saves a slot's state and puts it back, copying no more than each kind of state requires.

Recurrent and window states are copied when a snapshot is taken, since the next token destroys them. Keys and
values stay in their slot, and are copied only when that slot is about to overwrite them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakSet

import numpy as np

from stages.errors import InputError
from stages.lib.ir.interface import Port
from stages.lib.ir.states import POSITION_AXIS
from stages.lib.runtime.cursor import Cursor
from stages.lib.runtime.session import Session, Tensors


@dataclass(eq=False)
class Snapshot:
    """A sequence as it once was. It can be restored any number of times, and is freed like any object."""

    cursor: Cursor
    copies: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    """The states that have left the slot, each with a first axis of length 1."""

    @property
    def length(self) -> int:
        """The number of tokens in the sequence."""
        return self.cursor.length

    @property
    def nbytes(self) -> int:
        """The host memory that its copies take now. This grows once, if its slot is overwritten."""
        return sum(copy.nbytes for copy in self.copies.values())


class Snapshots:
    """Tracks a program's snapshots. Each method takes the session that holds the state at that moment."""

    def __init__(self, states: Sequence[Port], slots: int) -> None:
        self._rewindable = [port.name for port in states if port.state == "full"]
        self._fleeting = [port.name for port in states if port.state != "full"]
        self._taken: WeakSet[Snapshot] = WeakSet()
        self._resident: list[WeakSet[Snapshot]] = [WeakSet() for _ in range(slots)]
        """For each slot, the snapshots whose keys and values it still holds."""

    @property
    def any_resident(self) -> bool:
        """Whether some snapshot's keys and values lie in a slot."""
        return any(self._resident)

    def take(self, session: Session, slot: int, cursor: Cursor) -> Snapshot:
        """Return a snapshot of the slot, whose sequence ends at the cursor."""
        snapshot = Snapshot(cursor)
        self._taken.add(snapshot)
        if cursor.length:
            states = session.read_state(self._fleeting)
            snapshot.copies = {name: state[slot : slot + 1].copy() for name, state in states.items()}
            self._resident[slot].add(snapshot)
        return snapshot

    def restore(self, session: Session, slot: int, snapshot: Snapshot) -> None:
        """Put the snapshot's states into the slot."""
        if snapshot not in self._taken:
            raise InputError("This snapshot was taken from another program. Restore it there.")
        if not snapshot.length:
            return
        saved = {name: snapshot.copies[name] for name in self._fleeting}
        if snapshot not in self._resident[slot]:
            self.before_writing(session, slot, 0)
            saved |= self._keys_and_values(session, snapshot)
        # A device's states arrive in buffers that are read-only. The host's are changed in place.
        states = {name: np.require(old, requirements="W") for name, old in session.read_state(saved).items()}
        for name, state in states.items():
            target = state[slot : slot + 1]
            (_prefix(target, snapshot.length) if name in self._rewindable else target)[...] = saved[name]
        session.write_state(states)
        self._resident[slot].add(snapshot)

    def before_writing(self, session: Session, slot: int, position: int) -> None:
        """Copy out the keys and values that snapshots would lose if the slot were written from here on."""
        if not (resident := self._resident[slot]):
            return
        evicted = [snapshot for snapshot in resident if snapshot.length > position]
        if uncopied := [snapshot for snapshot in evicted if not self._is_whole(snapshot)]:
            # Each of them is a prefix of the longest, so they share one copy.
            longest = self._read(session, slot, max(snapshot.length for snapshot in uncopied))
            shared = {name: state.copy() for name, state in longest.items()}
            for snapshot in uncopied:
                snapshot.copies |= {name: _prefix(copy, snapshot.length) for name, copy in shared.items()}
        resident.difference_update(evicted)

    def _is_whole(self, snapshot: Snapshot) -> bool:
        return all(name in snapshot.copies for name in self._rewindable)

    def _keys_and_values(self, session: Session, snapshot: Snapshot) -> Tensors:
        if self._is_whole(snapshot):
            return {name: snapshot.copies[name] for name in self._rewindable}
        slot = next(slot for slot, resident in enumerate(self._resident) if snapshot in resident)
        return self._read(session, slot, snapshot.length)

    def _read(self, session: Session, slot: int, length: int) -> Tensors:
        states = session.read_state(self._rewindable)
        return {name: _prefix(state[slot : slot + 1], length) for name, state in states.items()}


def _prefix(state: np.ndarray, length: int) -> np.ndarray:
    """Return a view of the first `length` positions of keys or values."""
    return state[(slice(None),) * POSITION_AXIS + (slice(length),)]
