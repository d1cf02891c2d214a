"""Hands out paged state: a sequence takes entries as it grows, and a shared prefix is held once.

An entry that several sequences or snapshots hold is copied only when one of them would change it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stages.lib.ir.paging import PAGE_TOKENS, PENDING, Pool
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.state.allocator import Allocator, Snapshot
from stages.lib.runtime.state.budget import check_budget, default_budget
from stages.lib.runtime.state.kinds import Full, Kind, Recurrent, Window

NO_ENTRY = -1
_MOST_SPARE_BYTES = 256 << 20
"""Fresh memory is slow to touch, so up to this much stays resident after it is freed."""


class PageMove(NamedTuple):
    """Asks for an entry to be overwritten with another. With no source, its memory is given back."""

    pool: Pool
    entry: int
    source: int | None = None


class PageTable:
    """Says which entries of a pool each slot has, and who else holds them."""

    def __init__(self, pools: Sequence[Pool], slots: int, max_length: int) -> None:
        """A recurrent state's tentative tokens are in a second pool, under the same numbers."""
        self.pools, pool = pools, pools[0]
        self.kind: Kind = Window(pool.window) if pool.window else Full()
        if pool.kind == "recurrent":
            self.kind = Recurrent()
        self.entry_bytes = sum(pool.entry_bytes for pool in pools)
        self.rows = np.full((slots, len(self.kind.columns(0, max_length))), NO_ENTRY, np.int64)
        self.holders: Counter[int] = Counter()
        """How many slots and snapshots hold each entry that is in use."""
        self.in_slots: Counter[int] = Counter()
        self.spare: list[int] = []
        """The free entries that are still resident. They are taken first."""
        self.given_back: list[int] = []

    def free_entry(self) -> int:
        free = self.spare or self.given_back
        return free.pop() if free else len(self.holders)


class PageAllocator(Allocator[list[np.ndarray]]):
    """A snapshot is a copy of a slot's row in each table."""

    takes_tentative = True

    def __init__(self, spec: ProgramSpec, pools: Sequence[Pool], budget: int | None) -> None:
        """Without a budget, no whole request need fit. So a small machine can validate a long context."""
        assert spec.shapes is not None
        slots, pending = spec.shapes.slots, [pool for pool in pools if pool.name == PENDING]
        self.tables = [
            PageTable([pool, *pending] if pool.kind == "recurrent" else [pool], slots, spec.shapes.ctx_len)
            for pool in pools
            if pool not in pending
        ]
        super().__init__(spec, [table.kind for table in self.tables], slots, budget or default_budget(0))
        self.moves: list[PageMove] = []
        vision = spec.interface.vision
        self._longest_run = self.chunk_length + (
            (vision.fixed_tokens or 0) if vision and vision.lookahead else 0
        )
        """A step goes on past a chunk's end, to that of an image whose tokens attend to each other."""
        self._wrote_last_page = [False] * slots
        """Whether each slot wrote the last tokens of its last page, so that no other holder reads further."""
        if budget:
            whole = self._bytes_for(self.max_length)
            check_budget(budget, whole, f"one request of {self.max_length + 1} tokens")

    @property
    def capacity(self) -> int:
        lengths = range(self.max_length, 0, -PAGE_TOKENS)
        return max(min(self.budget // self._bytes_for(n), self.slots) * (n + 1) for n in lengths)

    def has_room(self, slot: int, length: int) -> bool:
        needed = self._bytes_for(length)
        for table in self.tables:
            held = np.count_nonzero(table.rows[slot] != NO_ENTRY) - self._must_copy(table, slot)
            needed -= int(held) * table.entry_bytes
        return self.used_bytes + needed <= self.budget

    def start(self, free: Sequence[int], usable: Mapping[Snapshot, int]) -> int:
        if usable:
            longest = max(usable, key=usable.__getitem__)
            self.restore(free[0], longest, usable[longest])
        return free[0]

    def rewind(self, slot: int, length: int) -> None:
        super().rewind(slot, length)
        self._wrote_last_page[slot] = False
        for table in self.tables:
            self._free_columns(
                table, slot, slice(table.kind.columns(length, length).stop if length else 0, None)
            )

    def drop(self, snapshot: Snapshot) -> None:
        for table, row in zip(self.tables, self.snapshots.pop(snapshot), strict=True):
            self._count(table, row, -1, in_slot=False)

    def takes_memory(self, snapshot: Snapshot) -> bool:
        rows = zip(self.tables, self.snapshots[snapshot], strict=True)
        return any(entry not in table.in_slots for table, row in rows for entry in _entries(row))

    def snapshot_bytes(self, length: int) -> int:
        return sum(len(table.kind.columns(length, length)) * table.entry_bytes for table in self.tables)

    def _add_blank(self, snapshot: Snapshot) -> None:
        self.snapshots[snapshot] = rows = []
        for table in self.tables:
            columns = table.kind.columns(snapshot.length, snapshot.length)
            rows.append(row := np.full(columns.stop, NO_ENTRY, np.int64))
            for column in columns:
                row[column] = table.free_entry()
                self._count(table, row[column : column + 1], 1, in_slot=False)
        self._give_back()

    def _bytes_for(self, length: int) -> int:
        return sum(t.kind.most_entries(length, self._longest_run) * t.entry_bytes for t in self.tables)

    def _must_copy(self, table: PageTable, slot: int) -> bool:
        """Say whether the slot's next token would change an entry that another holder reads."""
        entry = int(table.rows[slot, table.kind.written_column(self.cursors[slot].length)])
        return table.holders[entry] > 1 and not (table.kind.only_appends and self._wrote_last_page[slot])

    def _grow(self, slot: int, length: int) -> bool:
        start, lacking = self.cursors[slot].length, {}
        for table in self.tables:
            needed, written = table.kind.columns(start, length), table.kind.written_column(start)
            self._free_columns(table, slot, slice(needed.start))
            lacking[table] = [c for c in range(written, needed.stop) if table.rows[slot, c] == NO_ENTRY]
            lacking[table] += [written] * self._must_copy(table, slot)
        if self.used_bytes + sum(len(own) * t.entry_bytes for t, own in lacking.items()) > self.budget:
            return False
        for table, columns in lacking.items():
            for column in columns:
                entry, shared = table.free_entry(), int(table.rows[slot, column])
                if shared != NO_ENTRY:
                    pools = table.pools if self.cursors[slot].tentative else table.pools[:1]
                    self.moves += [PageMove(pool, entry, shared) for pool in pools]
                    self._free_columns(table, slot, slice(column, column + 1))
                table.rows[slot, column] = entry
                self._count(table, table.rows[slot, column : column + 1], 1, in_slot=True)
        self._give_back()
        self._wrote_last_page[slot], self._writable[slot] = True, length + -length % PAGE_TOKENS
        return True

    def _hold(self, slot: int, snapshot: Snapshot) -> list[np.ndarray]:
        length = snapshot.length
        rows = [table.rows[slot, : table.kind.columns(length, length).stop].copy() for table in self.tables]
        for table, row in zip(self.tables, rows, strict=True):
            self._count(table, row, 1, in_slot=False)
        return rows

    def _load(self, slot: int, snapshot: Snapshot, length: int) -> None:
        for table, row in zip(self.tables, self.snapshots[snapshot], strict=True):
            stop = table.kind.columns(length, length).stop
            table.rows[slot, :stop] = row[:stop]
            self._count(table, row[:stop], 1, in_slot=True)

    def _free_columns(self, table: PageTable, slot: int, columns: slice) -> None:
        self._count(table, table.rows[slot, columns], -1, in_slot=True)
        table.rows[slot, columns] = NO_ENTRY

    def _count(self, table: PageTable, row: np.ndarray, change: int, *, in_slot: bool) -> None:
        """Add a holder to each entry of the row, or take one away."""
        for entry in _entries(row):
            for counts in (table.holders, table.in_slots) if in_slot else (table.holders,):
                counts[entry] += change
                if not counts[entry]:
                    del counts[entry]
            if entry not in table.holders:
                table.spare.append(entry)
        self.used_bytes = sum(len(each.holders) * each.entry_bytes for each in self.tables)
        self.kept_bytes = self.used_bytes - sum(len(each.in_slots) * each.entry_bytes for each in self.tables)
        if change < 0:
            self._give_back()

    def _give_back(self) -> None:
        """Return spare entries to the system, so that what is resident stays within the budget."""
        excess = sum(len(table.spare) * table.entry_bytes for table in self.tables)
        excess -= min(_MOST_SPARE_BYTES, self.budget - self.used_bytes)
        for table in self.tables:
            while excess > 0 and table.spare:
                table.given_back.append(entry := table.spare.pop())
                self.moves += [PageMove(pool, entry) for pool in table.pools]
                excess -= table.entry_bytes


def _entries(row: np.ndarray) -> list[int]:
    entries: list[int] = row[row != NO_ENTRY].tolist()
    return entries
