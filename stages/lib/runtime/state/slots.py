"""Keeps account of state that a session holds in slots of a fixed size.

A snapshot stays in its slot, and is copied out only when the slot is about to overwrite it. The next
token does that to recurrent and window states, which we call the *fixed* states, since they never grow. Keys
and values are overwritten only when the slot goes back or takes another sequence.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stages.lib.ir.forms import ContextForms
from stages.lib.ir.interface import Port
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.ir.states import POSITION_AXIS
from stages.lib.runtime.session import DeviceRows
from stages.lib.runtime.state.allocator import Allocator, Snapshot
from stages.lib.runtime.state.budget import check_budget
from stages.lib.runtime.state.kinds import Full, Kind, Recurrent, Window

_COPIES_PER_PREFILL = 8
"""Copying is cheaper than prefill. We copy up to this many tokens of state to save one token of prefill."""


@dataclass(eq=False)
class HostCopy:
    """States that have left their slot. The runner fills in `states`, each with a first axis of length 1."""

    nbytes: int
    states: Mapping[str, Any] = field(default_factory=dict, repr=False)


class SlotMove(NamedTuple):
    """Asks for a slot's fixed states, or its first `length` keys and values, to be saved or loaded."""

    saves: bool
    slot: int
    copy: HostCopy
    length: int | None = None


@dataclass
class _Copies:
    """A snapshot's copies. Each is None while the state lies only in a slot, and may serve others too."""

    fixed: HostCopy | None = None
    keys_and_values: HostCopy | None = None


class SlotAllocator(Allocator[_Copies]):
    """A slot on the host counts in full against the budget. On a device, only the snapshots count."""

    def __init__(
        self, spec: ProgramSpec, budget: int, *, on_host: bool, device_rows: DeviceRows | None = None
    ) -> None:
        assert spec.shapes is not None
        budget = min(budget, device_rows.spare_bytes) if device_rows else budget
        states, slots, ctx_len = spec.interface.states, spec.shapes.slots, spec.shapes.ctx_len
        self._token_bytes = sum(_bytes(port) for port in states if port.state == "full")
        self._fixed_bytes = sum(_bytes(port) for port in states if port.state != "full")
        slot_bytes = (ctx_len * self._token_bytes + self._fixed_bytes) * on_host
        if spec.static_shapes:
            check_budget(budget, slots * slot_bytes, f"{slots} x {ctx_len} tokens, which every run touches,")
        elif slot_bytes:
            check_budget(budget, slot_bytes, f"one request of {ctx_len} tokens")
            slots = min(slots, budget // slot_bytes)
        super().__init__(spec, {_kind(port, spec.context) for port in states}, slots, budget)
        self.takes_tentative = spec.context.guesses > 0
        self.used_bytes = self._slots_bytes = slots * slot_bytes
        self.copies_cheaply = on_host or device_rows is not None
        if not self.copies_cheaply:
            self.least_shared = max(self.chunk_length, slots * self.max_length // _COPIES_PER_PREFILL)
        self.moves: list[SlotMove] = []
        self._resident: list[list[Snapshot]] = [[] for _ in range(slots)]
        """For each slot, the snapshots whose keys and values it holds."""

    @property
    def capacity(self) -> int:
        return self.rows * (self.max_length + 1)

    def extent(self, slot: int) -> int:
        """Return how many of the slot's positions hold something that its sequence or a snapshot needs."""
        return max([self.cursors[slot].length, *(snapshot.length for snapshot in self._resident[slot])])

    def take_moves(self) -> list[SlotMove]:
        """Return the moves that are due, but for saves whose snapshots have been dropped since."""
        moves, self.moves = self.moves, []
        needed = self._live_copies() | {move.copy for move in moves if not move.saves}
        return [move for move in moves if move.copy in needed]

    def start(self, free: Sequence[int], usable: Mapping[Snapshot, int]) -> int:
        def in_place(slot: int) -> int:
            return max((usable.get(snapshot, 0) for snapshot in self._resident[slot]), default=0)

        def merit(slot: int) -> tuple[int, bool]:
            # A slot that would lose much is left alone, unless what it shares cannot be copied from it.
            length, extent = in_place(slot), self.extent(slot)
            continues = _is_most_of(length, extent) or self.chunk_length <= length < self.least_shared
            return length if continues else 0, not extent

        slot = max(free, key=merit)
        kept, sources = in_place(slot), self._resident[slot]
        if max(usable.values(), default=0) >= kept + self.least_shared:
            kept, sources = 0, list(usable)
        unwanted = [each for each in self._resident[slot] if not self._is_worth_saving(each, kept)]
        if source := max(filter(usable.__contains__, sources), key=usable.__getitem__, default=None):
            self.restore(slot, source, usable[source])
        for snapshot in unwanted:
            self.drop(snapshot)
        return slot

    def drop(self, snapshot: Snapshot) -> None:
        del self.snapshots[snapshot]
        for resident in self._resident:
            if snapshot in resident:
                resident.remove(snapshot)
        self._count()

    def takes_memory(self, snapshot: Snapshot) -> bool:
        copies = self.snapshots[snapshot]
        return any(copy and copy.nbytes for copy in (copies.fixed, copies.keys_and_values))

    def snapshot_bytes(self, length: int) -> int:
        return self._fixed_bytes + length * self._token_bytes

    def _add_blank(self, snapshot: Snapshot) -> None:
        copies = HostCopy(self._fixed_bytes), HostCopy(snapshot.length * self._token_bytes)
        self.snapshots[snapshot] = _Copies(*copies)
        self._count()

    def _is_worth_saving(self, snapshot: Snapshot, kept: int) -> bool:
        """Say whether to copy what a snapshot would lose, when its slot goes on from `kept` tokens."""
        copies = self.snapshots[snapshot]
        in_the_way = snapshot.length > kept and copies.keys_and_values is None
        if snapshot.key is None or not (in_the_way or (self._fixed_bytes and copies.fixed is None)):
            return True
        if _is_most_of(kept, snapshot.length):
            return self.copies_cheaply and not in_the_way
        return self.copies_cheaply or (snapshot.is_conversation and snapshot.length >= self.least_shared)

    def _grow(self, slot: int, length: int) -> bool:
        self._save_before_writing(slot, self.cursors[slot].length)
        self._writable[slot] = self.max_length
        return True

    def _hold(self, slot: int, snapshot: Snapshot) -> _Copies:
        if snapshot.length:
            self._resident[slot].append(snapshot)
        return _Copies()

    def _load(self, slot: int, snapshot: Snapshot, length: int) -> None:
        copies, in_place = self.snapshots[snapshot], snapshot in self._resident[slot]
        if in_place and copies.fixed is None:
            return
        self._save_before_writing(slot, self.max_length if in_place else 0)
        if not in_place:
            home = next((at for at, resident in enumerate(self._resident) if snapshot in resident), -1)
            copies.fixed = copies.fixed or self._saved(home)
            self.moves.append(
                SlotMove(False, slot, copies.keys_and_values or self._saved(home, length), length)
            )
            if length == snapshot.length:
                self._resident[slot].append(snapshot)
        assert copies.fixed is not None
        self.moves.append(SlotMove(False, slot, copies.fixed))
        self._count()

    def _save_before_writing(self, slot: int, position: int) -> None:
        """Copy what snapshots would lose if the slot were written from this position on."""
        resident = {snapshot: self.snapshots[snapshot] for snapshot in self._resident[slot]}
        for copies in resident.values():
            copies.fixed = copies.fixed or self._saved(slot)
        lost = [s for s, copies in resident.items() if s.length > position and not copies.keys_and_values]
        if lost:
            # Each of them is a prefix of the longest, so they share one copy.
            shared = self._saved(slot, max(snapshot.length for snapshot in lost))
            for snapshot in lost:
                resident[snapshot].keys_and_values = shared
        self._resident[slot] = [snapshot for snapshot in resident if snapshot.length <= position]
        self._count()

    def _saved(self, slot: int, length: int | None = None) -> HostCopy:
        copy = HostCopy(self._fixed_bytes if length is None else length * self._token_bytes)
        self.moves.append(SlotMove(True, slot, copy, length))
        return copy

    def _live_copies(self) -> set[HostCopy]:
        return {copy for own in self.snapshots.values() for copy in (own.fixed, own.keys_and_values) if copy}

    def _count(self) -> None:
        self.kept_bytes = sum(copy.nbytes for copy in self._live_copies())
        self.used_bytes = self._slots_bytes + self.kept_bytes


def whole_state_bytes(spec: ProgramSpec) -> int:
    """Return what one sequence of `ctx_len` tokens takes. A model and its drafter share memory by this."""
    assert spec.shapes is not None
    return sum(
        _bytes(port) * (spec.shapes.ctx_len if port.state == "full" else 1) for port in spec.interface.states
    )


def _is_most_of(part: int, whole: int) -> bool:
    """Say whether computing the rest again would cost less than a copy of the whole."""
    return (whole - part) * _COPIES_PER_PREFILL <= whole


def _kind(state: Port, context: ContextForms) -> Kind:
    if state.state == "window":
        return Window(int(state.shape[POSITION_AXIS]) - context.spare_places)
    return Full() if state.state == "full" else Recurrent()


def _bytes(state: Port) -> int:
    """Return the size of one position of a slot's keys or values, or that of all of any other state."""
    dims = [dim for axis, dim in enumerate(state.shape) if state.state != "full" or axis != POSITION_AXIS]
    return np.dtype(state.dtype).itemsize * math.prod(map(int, dims[1:]))
