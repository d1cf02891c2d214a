"""Runs a session that holds its own state, with a row for each slot. Rows of one run are padded alike."""

from collections import deque
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np

from stages.lib.ir.interface import FINAL_HIDDEN
from stages.lib.ir.paging import SLOTS
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.ir.states import POSITION_AXIS
from stages.lib.runtime.runners.feeds import FeedBuilder
from stages.lib.runtime.runners.runner import Runner, StepLimits, cut, joined, separate_images
from stages.lib.runtime.session import DeviceRows, Pipeline, Session, Tensors
from stages.lib.runtime.spans import Span
from stages.lib.runtime.state.allocator import Snapshot
from stages.lib.runtime.state.slots import SlotAllocator

_SPLIT_CHUNKS = 8
"""Where prefill and decode are two programs, they take turns only after this many chunks."""
_PIPELINE_FILLS = 8
"""A pipeline drains after each step, so a prompt that delays no answer fills it this many times over."""
_PADDING_PER_SWAP = 8
"""Swapping two rows costs about as much as running this many rows of padding."""


class _Run(NamedTuple):
    session: Session
    batch: Sequence[int]
    """The rows of the state that the run takes."""
    chunks: Mapping[int, Span]
    seq_len: int


class SlotRunner(Runner):
    """`prefill` and `decode` are one session, or two between which the state travels through the host."""

    def __init__(
        self, spec: ProgramSpec, allocator: SlotAllocator, prefill: Session, decode: Session
    ) -> None:
        assert spec.shapes is not None
        self._spec, self._allocator, self._prefill, self._decode = spec, allocator, prefill, decode
        self._feeds = FeedBuilder(spec)
        self._all_rows = range(spec.shapes.slots)
        self._device: DeviceRows | None = getattr(prefill, "device_rows", None)
        """The holder's, if it has them."""
        self._skips_idle_rows = bool(self._device) or (prefill.state_on_host and not spec.static_shapes)
        """Whether a run takes only the rows from the first that it needs to the last."""
        self._prefills_singly = spec.shapes.full_batch_size is not None
        """Whether a prefill run has one row, and not all of them."""
        self._rows = list(range(allocator.slots))
        """The row of each slot. It changes where answers are moved next to each other."""
        self._padded = 0
        """The idle rows that decode runs have taken since the answers' rows were last consecutive."""
        self._growing = [port.name for port in spec.interface.states if port.state == "full"]
        self._fixed = [port.name for port in spec.interface.states if port.state != "full"]
        self._recurrent = [port.name for port in spec.interface.states if port.state == "recurrent"]
        self.sampler = getattr(decode, "sampler", None)
        self._holder = prefill
        """The session that has the present state."""
        self._has_run = False
        """Whether the holder has run since it got the state."""
        self._in_flight: int = getattr(prefill, "runs_in_flight", 1)
        turn = allocator.chunk_length * max(self._in_flight, 1 if prefill is decode else _SPLIT_CHUNKS)
        alone = allocator.chunk_length * self._in_flight * _PIPELINE_FILLS if self._in_flight > 1 else 0
        # Prompts go together only where a run pays for every row anyway.
        in_all = turn if self._prefills_singly or self._skips_idle_rows else turn * allocator.slots
        self.limits = StepLimits(
            in_all, turn, in_all, allocator.chunk_length if spec.static_shapes else 1, alone
        )
        self._longest_step, self.step_lengths = spec.context.longest_step, spec.context.step_lengths
        # A graph without the forms for guesses checks them as a chunk of a prompt, if it can drop them.
        checks_chunks = self._feeds.has_num_logits and prefill is decode and not spec.static_shapes
        if not (spec.context.guesses or (checks_chunks and allocator.is_trimmable(allocator.max_length))):
            self.why_no_guesses = f"on {decode.runner} it needs a build that names a speculation.method"

    def run(self, spans: Mapping[int, Span], wanted: Mapping[int, int]) -> dict[int, np.ndarray]:
        self.hidden = {}
        if self._allocator.moves:
            self._make_moves()
        if not wanted and (not self._device or self._device.bank_rows == len(self._all_rows)):
            return self._start(self._decode_run(spans), is_all=False, hand_over=False)()
        is_all, cursors = max(wanted.values(), default=1) > 1, self._allocator.cursors
        if not is_all or self._feeds.has_num_logits:
            runs = list(self._plan(spans, decodable=[slot for slot in spans if cursors[slot].length]))
        else:
            # Only a decode step gives the logits of all its tokens, and it takes no images.
            length = 1 if any(span.images for span in spans.values()) else self._longest_step
            runs = [run for tokens in cut(spans, length) for run in self._plan(tokens, decodable=spans)]
        pieces: dict[int, list[np.ndarray]] = {slot: [] for slot in spans}
        # More of a prompt follows a span whose logits are not wanted.
        last = self._decode if any(wanted.get(slot, 1) for slot in spans) else self._prefill
        for results in self._execute(runs, is_all, last):
            for slot, rows in results.items():
                pieces[slot] = [*pieces[slot], rows] if is_all else [rows]
        return joined(pieces, wanted)

    def settle(self) -> None:
        self._make_moves()
        if not self._needs_state():
            self._holder.forget_state()

    def state_of(self, slot: int) -> list[np.ndarray]:
        self._make_moves()
        return list(self._row(self._rows[slot], self._allocator.cursors[slot].length).values())

    def memory_of(self, blank: Snapshot) -> list[np.ndarray]:
        # Only the session knows the types and shapes of its states.
        states, copies = _copied(self._row(0, blank.length)), self._allocator.snapshots[blank]
        assert copies.fixed and copies.keys_and_values
        copies.fixed.states = copies.keys_and_values.states = states
        return list(states.values())

    def _row(self, row: int, length: int) -> Tensors:
        """Return views of one row's states, with the keys and values of its first `length` tokens."""
        states = sorted(self._holder.read_state([*self._growing, *self._fixed]).items())
        return {
            name: _first(s[row : row + 1], length if name in self._growing else None) for name, s in states
        }

    def _plan(self, spans: Mapping[int, Span], decodable: Container[int]) -> Iterator[_Run]:
        """Yield the prefill runs, then the decode runs for those `decodable` slots that get little text."""
        short = {s: span for s, span in spans.items() if len(span) <= self._longest_step and not span.images}
        steps = [slot for slot in short if slot in decodable]
        # Rows may be swapped here, which has to come before any run is planned on them.
        decode = [self._decode_run({s: short[s] for s in group}) for group in self._step_groups(steps)]
        prompts = {slot: span for slot, span in spans.items() if slot not in steps}
        chunk_length, singly = self._allocator.chunk_length, self._prefills_singly or self._skips_idle_rows
        for group in [{slot: prompts[slot]} for slot in prompts] if singly else [prompts]:
            for together in cut(group, chunk_length, self._feeds.image_capacity):
                for chunks in separate_images(together, self._spec.interface.vision):
                    seq_len = chunk_length if self._spec.static_shapes else max(map(len, chunks.values()))
                    yield _Run(
                        self._prefill, self._around(chunks) if singly else self._all_rows, chunks, seq_len
                    )
        yield from decode

    def _step_groups(self, slots: list[int]) -> list[list[int]]:
        """Return the slots in groups that one decode run can take."""
        if device := self._device:
            return [list(group) for _, group in groupby(sorted(slots), lambda slot: slot // device.bank_rows)]
        return [slots[at : at + self._allocator.rows] for at in range(0, len(slots), self._allocator.rows)]

    def _decode_run(self, tokens: Mapping[int, Span]) -> _Run:
        seq_len = max(map(len, tokens.values()))
        if self._spec.static_shapes:
            seq_len = next(length for length in self.step_lengths if length >= seq_len)
        if (width := self._allocator.rows) < self._allocator.slots:
            # Padding changes no state, so any other slots can fill the rows that are idle.
            filled = [*tokens, *(slot for slot in self._all_rows if slot not in tokens)][:width]
            return _Run(self._decode, filled, tokens, seq_len)
        if not self._skips_idle_rows:
            return _Run(self._decode, self._all_rows, tokens, seq_len)
        batch = self._around(tokens)
        self._padded = self._padded + len(batch) - len(tokens) if len(batch) > len(tokens) else 0
        if self._padded >= _PADDING_PER_SWAP:
            self._padded = 0
            gap = next(row for row in batch if self._rows.index(row) not in tokens)
            self._swap(self._rows.index(gap), self._rows.index(batch[-1]))
            batch = self._around(tokens)
        return _Run(self._decode, batch, tokens, seq_len)

    def _around(self, slots: Collection[int]) -> range:
        """Return the rows of a run. On a device they begin a bank, and the slots move there as it starts."""
        rows = [self._rows[slot] for slot in slots]
        if self._device:
            first = rows[0] - rows[0] % self._device.bank_rows
            return range(first, first + len(rows))
        return range(min(rows), max(rows) + 1)

    def _move_into(self, batch: Sequence[int], slots: Collection[int]) -> None:
        outside = [slot for slot in slots if self._rows[slot] not in batch]
        in_the_way = [slot for slot, row in enumerate(self._rows) if row in batch and slot not in slots]
        for pair in zip(outside, in_the_way, strict=True):
            self._swap(*pair)

    def _execute(self, runs: list[_Run], is_all: bool, last: Session) -> Iterator[dict[int, np.ndarray]]:
        """Yield each run's logits, with as many in flight as prefill takes. `last` needs the state next."""
        started: deque[Callable[[], dict[int, np.ndarray]]] = deque()
        for run, following in zip(runs, [*(run.session for run in runs[1:]), last], strict=True):
            started.append(self._start(run, is_all, hand_over=following is not run.session))
            if len(started) == self._in_flight:
                yield started.popleft()()
        for finish in started:
            yield finish()

    def _start(self, run: _Run, is_all: bool, *, hand_over: bool) -> Callable[[], dict[int, np.ndarray]]:
        """Start the run and move its slots on. Return a function that waits for each slot's logits."""
        if run.session is not self._holder:
            self._hand_over(run.session)
        if self._device:
            self._move_into(run.batch, run.chunks)
        cursors, rows = self._allocator.cursors, self._rows
        by_row = {rows[slot]: (cursors[slot], chunk) for slot, chunk in run.chunks.items()}
        fresh = [row for row, (at, _) in by_row.items() if not at.length]
        if fresh and self._skips_idle_rows and not self._device:
            self._clear(fresh)
        is_short = run.seq_len <= self._longest_step
        num_logits = run.seq_len if is_short else max(map(len, run.chunks.values())) if is_all else 1
        feeds = self._feeds.padded(run.batch, by_row, run.seq_len, num_logits)
        if self._spec.interface.vision:
            feeds |= self._feeds.images([by_row[r][1] for r in sorted(by_row)], first_run=not self._has_run)
        if self._skips_idle_rows:
            feeds[SLOTS] = np.array([rows.index(row) for row in run.batch])
        draws = {run.batch.index(row): chunk.draw for row, (_, chunk) in by_row.items() if chunk.draw}
        outputs = _started(run.session, feeds, fetch_state=hand_over, **({"draws": draws} if draws else {}))
        self._has_run, positions = True, {slot: cursors[slot].length for slot in run.chunks}
        for slot, chunk in run.chunks.items():
            cursors[slot] = cursors[slot].after(chunk)
            if chunk.tentative and not is_short:  # The graph keeps only a short run's tokens pending.
                cursors[slot] = cursors[slot]._replace(tentative=0)
        return lambda: self._results(run, positions, outputs())

    def _results(self, run: _Run, positions: Mapping[int, int], outputs: Tensors) -> dict[int, np.ndarray]:
        results = {}
        for slot, chunk in run.chunks.items():
            row = run.batch.index(self._rows[slot])
            if FINAL_HIDDEN in outputs:
                own = outputs[FINAL_HIDDEN][row, : len(chunk)].copy()
                self.hidden.setdefault(slot, []).append((positions[slot], own))
            results[slot] = self._feeds.real_logits(outputs["logits"][row], len(chunk))
        return results

    def _clear(self, rows: list[int]) -> None:
        """Zero these rows' recurrent state. Older CPU graphs multiply it by 0 instead, which keeps a NaN."""
        states = self._writable(self._recurrent)
        for state in states.values():
            state[rows] = 0
        self._holder.write_state(states)

    def _needs_state(self) -> bool:
        return any(map(self._allocator.extent, range(self._allocator.slots)))

    def _hand_over(self, session: Session) -> None:
        if self._needs_state():
            session.write_state(self._holder.read_state([*self._growing, *self._fixed]))
        self._holder.forget_state()
        self._holder, self._has_run, self._device = session, False, getattr(session, "device_rows", None)

    def _make_moves(self) -> None:
        for saves, slot, copy, length in self._allocator.take_moves():
            row, names = self._rows[slot], self._fixed if length is None else self._growing
            if self._device and saves:
                copy.states = self._device.save(row, names, length)
            elif self._device:
                self._device.load(row, {name: copy.states[name] for name in names if name in copy.states})
            elif saves:
                states = self._holder.read_state(names)
                copy.states = _copied({name: _first(s[row : row + 1], length) for name, s in states.items()})
            elif names:
                states = self._writable(names)
                for name, state in states.items():
                    _first(state[row : row + 1], length)[...] = _first(copy.states[name], length)
                self._holder.write_state(states)

    def _swap(self, first: int, second: int) -> None:
        """Exchange the rows of two slots."""
        one, other = self._rows[first], self._rows[second]
        lengths = {one: self._allocator.extent(first), other: self._allocator.extent(second)}
        if device := self._device:
            copies = {
                row: {**device.save(row, self._growing, length), **device.save(row, self._fixed, None)}
                for row, length in lengths.items()
                if length
            }
            for row, copy in copies.items():
                device.load(one + other - row, copy)
        else:
            states = self._writable([*self._growing, *self._fixed])
            for name, state in states.items():
                used = _first(state, max(lengths.values()) if name in self._growing else None)
                used[one], used[other] = used[other], used[one].copy()
            self._holder.write_state(states)
        self._rows[first], self._rows[second] = other, one

    def _writable(self, names: Collection[str]) -> Tensors:
        """Return states to change. A device's arrive in read-only buffers, and the host's change in place."""
        return {name: np.require(s, requirements="W") for name, s in self._holder.read_state(names).items()}


def _started(session: Session, feeds: Tensors, **options: Any) -> Callable[[], Tensors]:
    """Return a function that gives a run's outputs. Only a pipeline is left to work meanwhile."""
    if getattr(session, "runs_in_flight", 1) > 1:
        return cast(Pipeline, session).start(feeds, **options)
    outputs = session.run(feeds, **options)
    return lambda: outputs


def _first(state: np.ndarray, length: int | None) -> np.ndarray:
    """Return a view of the first `length` positions of keys or values. With None, it is any state whole."""
    return state if length is None else state[(slice(None),) * POSITION_AXIS + (slice(length),)]


def _copied(states: Tensors) -> Tensors:
    # NumPy asks for huge pages for one large block, which halves the time of the copy.
    block, copies = np.empty(sum(state.nbytes for state in states.values()), np.uint8), {}
    for name, state in states.items():
        own, block = block[: state.nbytes], block[state.nbytes :]
        copies[name] = own.view(state.dtype).reshape(state.shape)
        copies[name][...] = state
    return copies
