"""Saves a slot's state and puts it back, copying no more than each kind of state requires.

Recurrent and window states are copied when a snapshot is taken, since the next token destroys them. Keys and
values stay in their slot, and are copied only when that slot is about to overwrite them.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakSet

import numpy as np

from stages.errors import InputError
from stages.lib.ir.interface import Port
from stages.lib.ir.states import POSITION_AXIS
from stages.lib.runtime.cursor import Cursor
from stages.lib.runtime.session import Session, Tensors


class _Copy:
    """States that have left their slot, each with a first axis of length 1."""

    def __init__(self, states: Tensors) -> None:
        self.nbytes = sum(state.nbytes for state in states.values())
        # NumPy asks for huge pages for one large block, which halves the time of the copy.
        block, self.states = np.empty(self.nbytes, np.uint8), {}
        for name, state in states.items():
            own, block = block[: state.nbytes], block[state.nbytes :]
            self.states[name] = own.view(state.dtype).reshape(state.shape)
            self.states[name][...] = state


@dataclass(eq=False)
class Snapshot:
    """A sequence as it once was. It can be restored any number of times, and is freed like any object."""

    cursor: Cursor
    fleeting: _Copy = field(repr=False)
    """The recurrent and window states."""
    keys_and_values: _Copy | None = field(default=None, repr=False)
    """This is None while they lie only in a slot. A copy may be shared with a longer snapshot."""

    @property
    def length(self) -> int:
        """The number of tokens in the sequence."""
        return self.cursor.length

    @property
    def nbytes(self) -> int:
        """The host memory that its copies take now. This grows once, if its slot is overwritten."""
        return footprint([self])


def footprint(snapshots: Iterable[Snapshot]) -> int:
    """Return the host memory that the snapshots' copies take together."""
    copies = {copy for snapshot in snapshots for copy in (snapshot.fleeting, snapshot.keys_and_values)}
    return sum(copy.nbytes for copy in copies if copy)


class Snapshots:
    """Tracks a program's snapshots. Each method takes the session that holds the state at that moment."""

    def __init__(self, states: Sequence[Port], slots: int) -> None:
        self._ports = states
        self._rewindable = [port.name for port in states if port.state == "full"]
        self._fleeting = [port.name for port in states if port.state != "full"]
        self._taken: WeakSet[Snapshot] = WeakSet()
        self._resident: list[WeakSet[Snapshot]] = [WeakSet() for _ in range(slots)]
        """For each slot, the snapshots whose keys and values it still holds."""

    @property
    def any_resident(self) -> bool:
        """Whether some snapshot's keys and values lie in a slot."""
        return any(self._resident)

    def is_resident(self, slot: int, snapshot: Snapshot) -> bool:
        """Say whether the slot holds the snapshot's keys and values."""
        return snapshot in self._resident[slot]

    def bytes_of(self, length: int) -> int:
        """Return the size of a whole copy of a slot that has so many tokens."""
        per_token, fixed = self._sizes
        return length * per_token + fixed

    def take(self, session: Session, slot: int, cursor: Cursor) -> Snapshot:
        """Return a snapshot of the slot, whose sequence ends at the cursor."""
        states = session.read_state(self._fleeting) if cursor.length else {}
        snapshot = Snapshot(cursor, _Copy({name: state[slot : slot + 1] for name, state in states.items()}))
        self._taken.add(snapshot)
        if cursor.length:
            self._resident[slot].add(snapshot)
        return snapshot

    def restore(self, session: Session, slot: int, snapshot: Snapshot, length: int) -> None:
        """Put the snapshot's states into the slot. Of its keys and values, only the first `length` count."""
        if snapshot not in self._taken:
            raise InputError("This snapshot was taken from another program. Restore it there.")
        if not length:
            return
        saved = dict(snapshot.fleeting.states)
        if snapshot not in self._resident[slot]:
            self.before_writing(session, slot, 0)
            saved |= self._keys_and_values(session, snapshot, length)
        states = _writable(session, saved)
        for name, state in states.items():
            target = state[slot : slot + 1]
            (target if name in snapshot.fleeting.states else _prefix(target, length))[...] = saved[name]
        session.write_state(states)
        if length == snapshot.length:
            self._resident[slot].add(snapshot)

    def swap(self, session: Session, first: int, second: int, length: int) -> None:
        """Exchange the states of two slots, neither of which has more than `length` tokens."""
        resident = self._resident[first], self._resident[second]
        length = max([length, *(snapshot.length for snapshots in resident for snapshot in snapshots)])
        states = _writable(session, [*self._rewindable, *self._fleeting])
        for name, state in states.items():
            used = state if name in self._fleeting else _prefix(state, length)
            used[first], used[second] = used[second], used[first].copy()
        session.write_state(states)
        self._resident[second], self._resident[first] = resident

    def before_writing(self, session: Session, slot: int, position: int) -> None:
        """Copy out the keys and values that snapshots would lose if the slot were written from here on."""
        if not (resident := self._resident[slot]):
            return
        evicted = [snapshot for snapshot in resident if snapshot.length > position]
        if uncopied := [snapshot for snapshot in evicted if snapshot.keys_and_values is None]:
            # Each of them is a prefix of the longest, so they share one copy.
            shared = _Copy(self._read(session, slot, max(snapshot.length for snapshot in uncopied)))
            for snapshot in uncopied:
                snapshot.keys_and_values = shared
        resident.difference_update(evicted)

    @cached_property
    def _sizes(self) -> tuple[int, int]:
        """The bytes of a token's keys and values, and those of a slot's other states."""
        sizes = [0, 0]
        for port in self._ports:
            is_fleeting = port.state != "full"
            dims = (dim for axis, dim in enumerate(port.shape) if is_fleeting or axis != POSITION_AXIS)
            sizes[is_fleeting] += np.dtype(port.dtype).itemsize * math.prod(map(int, list(dims)[1:]))
        return sizes[0], sizes[1]

    def _keys_and_values(self, session: Session, snapshot: Snapshot, length: int) -> Tensors:
        if snapshot.keys_and_values is not None:
            return {name: _prefix(copy, length) for name, copy in snapshot.keys_and_values.states.items()}
        slot = next(slot for slot, resident in enumerate(self._resident) if snapshot in resident)
        return self._read(session, slot, length)

    def _read(self, session: Session, slot: int, length: int) -> Tensors:
        states = session.read_state(self._rewindable)
        return {name: _prefix(state[slot : slot + 1], length) for name, state in states.items()}


def _writable(session: Session, names: Collection[str]) -> Tensors:
    """Return states to change. A device's arrive in read-only buffers, and the host's change in place."""
    return {name: np.require(state, requirements="W") for name, state in session.read_state(names).items()}


def _prefix(state: np.ndarray, length: int) -> np.ndarray:
    """Return a view of the first `length` positions of keys or values."""
    return state[(slice(None),) * POSITION_AXIS + (slice(length),)]
