"""Runs a paged session. One run takes the tokens of any sequences end to end, with no padding."""

import mmap
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from stages.errors import InputError
from stages.lib.ir.interface import FINAL_HIDDEN, HEAD_HIDDEN, LOOKAHEAD, LORA_IDS, SEQUENCE_LENGTHS
from stages.lib.ir.paging import LOGIT_TOKENS, PENDING, SLOTS, SPANS, Pool
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.runners.feeds import FeedBuilder
from stages.lib.runtime.runners.runner import Runner, StepLimits, cut, joined, separate_images
from stages.lib.runtime.session import Session
from stages.lib.runtime.spans import Span
from stages.lib.runtime.state.allocator import Snapshot
from stages.lib.runtime.state.pages import PageAllocator
from stages.lib.runtime.state_memory import give_back

_SHARE_BESIDE_ANSWERS = 3 / 8
"""While other calls' answers are under way, prompts get this much of a chunk, so that no answer stalls."""
_CHUNKS_ALONE, _LONGEST_RUN = 8, 1024
"""Otherwise a prompt gets several chunks at once, so that each of a mixture's experts meets more tokens."""


class PageRunner(Runner):
    """Owns the pools. Each could take the whole budget, but only the entries in use are resident."""

    def __init__(self, spec: ProgramSpec, allocator: PageAllocator, session: Session) -> None:
        self._allocator, self._session, self._vision = allocator, session, spec.interface.vision
        self._feeds, self._has_run = FeedBuilder(spec), False
        chunk = allocator.chunk_length
        alone = max(min(_CHUNKS_ALONE * chunk, _LONGEST_RUN), chunk)
        self.limits = StepLimits(chunk, chunk, max(int(chunk * _SHARE_BESIDE_ANSWERS), 1), alone=alone)
        self._memory = {
            pool.name: _mapped(pool, allocator.budget // table.entry_bytes)
            for table in allocator.tables
            for pool in table.pools
        }
        self._pools = {
            pool.name: np.frombuffer(self._memory[pool.name], pool.dtype).reshape(-1, pool.width)
            for table in allocator.tables
            for pool in table.pools
        }
        self._tables = {t.pools[0].table: t.rows for t in allocator.tables if t.pools[0].kind != "recurrent"}
        self._states = next((t.rows for t in allocator.tables if t.pools[0].kind == "recurrent"), None)

    def run(self, spans: Mapping[int, Span], wanted: Mapping[int, int]) -> dict[int, np.ndarray]:
        return self._run_in_pieces(spans, wanted, self.limits.alone)

    def run_in_chunks(self, spans: Mapping[int, Span], wanted: Mapping[int, int]) -> dict[int, np.ndarray]:
        return self._run_in_pieces(spans, wanted, self._allocator.chunk_length)

    def _run_in_pieces(
        self, spans: Mapping[int, Span], wanted: Mapping[int, int], longest: int
    ) -> dict[int, np.ndarray]:
        self.hidden = {}
        if self._allocator.moves:
            self.settle()
        if not wanted or all(len(span) <= longest and not span.images for span in spans.values()):
            return self._execute(spans, wanted)
        pieces: dict[int, list[np.ndarray]] = {slot: [] for slot in spans}
        for together in cut(spans, longest):
            for chunks in separate_images(together, self._vision):
                rows = {
                    slot: min(wanted[slot], len(chunk)) for slot, chunk in chunks.items() if slot in wanted
                }
                for slot, logits in self._execute(chunks, rows).items():
                    pieces[slot].append(logits)
        return joined(pieces, wanted)

    def settle(self) -> None:
        moves, self._allocator.moves = self._allocator.moves, []
        for pool, entry, source in moves:
            if source is not None:
                self._pools[pool.name][entry] = self._pools[pool.name][source]
            else:
                give_back(self._memory[pool.name], entry * pool.entry_bytes, pool.entry_bytes)

    def state_of(self, slot: int) -> list[np.ndarray]:
        allocator = self._allocator
        return self._entries([table.rows[slot] for table in allocator.tables], allocator.cursors[slot].length)

    def memory_of(self, blank: Snapshot) -> list[np.ndarray]:
        return self._entries(self._allocator.snapshots[blank], blank.length)

    def close(self) -> None:
        self._pools, self._memory, self._allocator.moves = {}, {}, []

    def _entries(self, rows: Sequence[np.ndarray], length: int) -> list[np.ndarray]:
        """Return the entries that a sequence's next token reads, given its row in each table."""
        self.settle()  # A move that is due may change any of them.
        return [
            self._pools[table.pools[0].name][row[column]]
            for table, row in zip(self._allocator.tables, rows, strict=True)
            for column in table.kind.columns(length, length)
        ]

    def _execute(self, chunks: Mapping[int, Span], wanted: Mapping[int, int]) -> dict[int, np.ndarray]:
        cursors, states = self._allocator.cursors, self._states
        # Lists are quicker than NumPy for the few numbers of a decode step.
        ids: list[int] = []
        positions: list[int] = []
        logit_tokens: list[int] = []
        rows, own_logits, results = [], {}, {}
        for slot, chunk in chunks.items():
            cursor, first = cursors[slot], len(ids)
            ids.extend(chunk.token_ids)
            count, given = len(ids) - first, len(logit_tokens)
            positions += range(cursor.length, cursor.length + count)
            logit_tokens += range(len(ids) - wanted.get(slot, 1), len(ids))
            state = 0 if states is None else states.item(slot)
            rows.append((first, count, cursor.length, state, cursor.tentative, chunk.tentative))
            own_logits[slot] = slice(given, len(logit_tokens))
        slots = np.array(list(chunks), np.int64)
        feeds = self._pools | {
            "input_ids": np.array([ids], np.int64),
            "position_ids": np.array([positions], np.int64),
            SPANS: np.array(rows, np.int64),
            LOGIT_TOKENS: np.array(logit_tokens, np.int64),
            SLOTS: slots,
        }
        for name, table in self._tables.items():
            feeds[name] = table.take(slots, 0)
        if self._feeds.has_mrope:
            feeds["position_ids"] = planes = np.stack([feeds["position_ids"]] * 4)
            for (slot, chunk), (first, count, *_) in zip(chunks.items(), rows, strict=True):
                planes[1:, 0, first : first + count] = cursors[slot].rope(chunk)
        if self._feeds.has_lengths:
            lengths = [cursors[slot].final_length(chunk) for slot, chunk in chunks.items()]
            feeds[SEQUENCE_LENGTHS] = np.repeat(lengths, [*map(len, chunks.values())])[None]
        if any(adapters := [cursors[slot].adapter_for(chunk) for slot, chunk in chunks.items()]):
            feeds[LORA_IDS] = np.repeat(adapters, [*map(len, chunks.values())])[None]
        if self._feeds.has_lookahead:
            feeds[LOOKAHEAD] = np.concatenate([chunk.lookahead for chunk in chunks.values()])[None]
        if self._vision:
            feeds |= self._feeds.images(chunks.values(), first_run=not self._has_run)
        if previous := [chunk.hidden for chunk in chunks.values() if chunk.hidden is not None]:
            feeds[HEAD_HIDDEN] = np.concatenate(previous)[None]
        outputs = self._session.run(feeds)
        logits, self._has_run = outputs["logits"][0], True
        if (hidden := outputs.get(FINAL_HIDDEN)) is not None:
            for slot, (first, count, position, *_) in zip(chunks, rows, strict=True):
                self.hidden.setdefault(slot, []).append((position, hidden[0, first : first + count].copy()))
        for slot, chunk in chunks.items():
            cursors[slot] = cursors[slot].after(chunk)
            results[slot] = logits[own_logits[slot]]
        return results


def _mapped(pool: Pool, entries: int) -> mmap.mmap:
    """Return memory that takes no room until it is written."""
    try:
        memory = mmap.mmap(-1, entries * pool.entry_bytes, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Cannot set aside the memory for state ({error}). Lower hw.state_memory."
        ) from error
    if pool.name != PENDING:
        with suppress(AttributeError, OSError):  # Huge pages are faster, but not every system has them.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
