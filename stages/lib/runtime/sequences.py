"""The sequences of tokens that a language program holds. Each can be extended, kept and restored."""

from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

import numpy as np

from stages.errors import InputError
from stages.lib.ir.interface import Port
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.ir.states import POSITION_AXIS
from stages.lib.runtime.cursor import Cursor
from stages.lib.runtime.feeds import FeedBuilder
from stages.lib.runtime.session import Session
from stages.lib.runtime.snapshots import Snapshot, Snapshots
from stages.lib.runtime.spans import Span

Logits = Literal["last", "all"]


class _Run(NamedTuple):
    session: Session
    batch: Sequence[int]
    """The slot of each row."""
    chunks: Mapping[int, Span]
    seq_len: int


class Sequences:
    """Holds one sequence in each of a program's slots. A call leaves the slots that it does not name alone.

    `prefill` and `decode` are one session, or two between which the state travels through the host. One
    thread at a time may call it. If a run fails, release or restore the slots that the call named.
    """

    def __init__(self, spec: ProgramSpec, prefill: Session, decode: Session) -> None:
        assert spec.shapes is not None
        self.slots = spec.shapes.slots
        self.max_length = spec.shapes.ctx_len - 1
        """The most tokens that a slot holds. The last position of the context takes the writes of padding."""
        self.chunk_length = spec.shapes.prefill_seq_len
        """The most tokens of a slot that one run takes."""
        self.prefills_singly = spec.shapes.full_batch_size is not None
        """Whether a prefill runs one slot at a time, and not all of them together."""
        self.state_on_host = prefill.state_on_host
        """Whether it is cheap to copy part of a slot's state. A device moves all of its slots at once."""
        self.has_static_shapes = spec.static_shapes
        self.skips_idle_slots = self.state_on_host and not spec.static_shapes
        """Whether a run takes only the slots from the first that it needs to the last."""
        self.is_split = prefill is not decode
        """Whether the whole state moves each time that prefill and decode take turns."""
        self.rewind_limit = min(
            (_tokens_kept(port, self.max_length) for port in spec.interface.states), default=self.max_length
        )
        """The length up to which a sequence has lost nothing, and so can go back without a snapshot."""
        self._spec, self._prefill, self._decode = spec, prefill, decode
        self._feeds = FeedBuilder(spec)
        self._snapshots = Snapshots(spec.interface.states, self.slots)
        self._cursors = [Cursor()] * self.slots
        self._holder = prefill
        """The session that has the present state."""
        self._has_run = False
        """Whether the holder has run since it got the state."""

    def length(self, slot: int) -> int:
        """Return the number of tokens in the slot."""
        return self.cursor(slot).length

    def cursor(self, slot: int) -> Cursor:
        """Return the end of the slot's sequence, which knows the tokens before it."""
        if not 0 <= slot < self.slots:
            raise InputError(f"The program has {self.slots} slots, so there is no slot {slot}.")
        return self._cursors[slot]

    def check(self, span: Span, after: int = 0) -> None:
        """Refuse a span that a slot could not take after so many tokens."""
        length = after + len(span)
        if not len(span):
            raise InputError("The span is empty. Give at least one token.")
        if length > self.max_length:
            raise InputError(
                f"The sequence would have {length} tokens, and a slot holds at most {self.max_length}. "
                f"Build with ctx_len={length + 1} or more."
            )
        if span.images and self._spec.interface.vision is None:
            raise InputError("The span has images, but this build is text only.")

    def extend(self, spans: Mapping[int, Span], logits: Logits = "last") -> dict[int, np.ndarray]:
        """Add a span to each named slot, and return each slot's logits as [tokens, vocabulary].

        They are those after the span's last token, or after each of its tokens. Spans may have any lengths.
        To interleave a long prompt with other slots' decoding, give it `chunk_length` tokens at a time.
        """
        for slot, span in spans.items():
            self.check(span, self.length(slot))
        self._make_way(spans)
        if logits == "last" or self._feeds.has_num_logits:
            runs = list(self._plan(spans, decodable=[slot for slot in spans if self._cursors[slot].length]))
        else:
            # The graph gives only each row's last logits, so every token needs a run.
            runs = [run for tokens in _cut(spans, 1) for run in self._plan(tokens, decodable=spans)]
        results: dict[int, list[np.ndarray]] = {slot: [] for slot in spans}
        for run, following in zip(runs, [*(run.session for run in runs[1:]), self._decode], strict=False):
            for slot, rows in self._execute(run, logits, hand_over=following is not run.session).items():
                if logits == "last":
                    results[slot].clear()
                results[slot].append(rows)
        return {slot: np.concatenate(rows) if len(rows) > 1 else rows[0] for slot, rows in results.items()}

    def step(self, spans: Mapping[int, Span]) -> dict[int, np.ndarray]:
        """Do as `extend` does, where each span is one text token and no slot is empty or full.

        It leaves out the checks and the planning, whose time would add to that of every decoded token.
        """
        self._make_way(spans)
        return self._execute(_Run(self._decode, self._batch(spans), spans, 1), "last", hand_over=False)

    def snapshot(self, slot: int) -> Snapshot:
        """Return the slot's sequence as it is now. The snapshot stays valid whatever happens to the slot."""
        return self._snapshots.take(self._holder, slot, self.cursor(slot))

    def snapshot_bytes(self, length: int) -> int:
        """Return the most host memory that a snapshot of so many tokens can come to take."""
        return self._snapshots.bytes_of(length)

    def holds(self, slot: int, snapshot: Snapshot) -> bool:
        """Say whether the snapshot's keys and values lie in the slot, so that restoring there copies none."""
        return self._snapshots.is_resident(slot, snapshot)

    def vacate(self, slot: int, position: int) -> None:
        """Make now the copies that snapshots need before the slot is written from this position on."""
        self._snapshots.before_writing(self._holder, slot, position)

    def restore(self, slot: int, snapshot: Snapshot, length: int | None = None) -> None:
        """Replace the slot's sequence with a snapshot from any slot, rewound to `length` if that is given."""
        self.cursor(slot)
        cursor = snapshot.cursor if length is None else self._rewound(snapshot.cursor, length)
        self._snapshots.restore(self._holder, slot, snapshot, cursor.length)
        self._cursors[slot] = cursor

    def rewind(self, slot: int, length: int) -> None:
        """Keep only the slot's first `length` tokens. Past `rewind_limit`, that is all of them or none."""
        self._cursors[slot] = self._rewound(self.cursor(slot), length)
        if not self._needs_state():
            self._holder.forget_state()

    def release(self, slot: int) -> None:
        """Empty the slot, so that its next span starts a new sequence. This runs nothing."""
        self.rewind(slot, 0)

    def release_all(self) -> None:
        """Empty every slot."""
        for slot in range(self.slots):
            self.release(slot)

    def swap(self, first: int, second: int) -> None:
        """Exchange the sequences of two slots."""
        cursors = self.cursor(first), self.cursor(second)
        self._snapshots.swap(self._holder, first, second, max(cursor.length for cursor in cursors))
        self._cursors[second], self._cursors[first] = cursors

    def _rewound(self, cursor: Cursor, length: int) -> Cursor:
        if not 0 <= length <= cursor.length:
            raise InputError(f"The sequence has {cursor.length} tokens, so it cannot be rewound to {length}.")
        if cursor.length > self.rewind_limit and 0 < length < cursor.length:
            raise InputError("This model has state that cannot be rewound. Restore a snapshot instead.")
        return cursor.rewound(length)

    def _make_way(self, spans: Mapping[int, Span]) -> None:
        """Do what must come before the spans are written to their slots."""
        if (original := self._spec.interface.original_context) is not None:
            self._rerun_past(original, spans)
        for slot in spans:
            self.vacate(slot, self._cursors[slot].length)

    def _rerun_past(self, original: int, spans: Mapping[int, Span]) -> None:
        """Run a slot's tokens again if its span takes it to the other side of LongRoPE's original context.

        The sequence's length decides how all of its tokens are rotated, so every stored key changes.
        """
        stale = {}
        for slot, span in spans.items():
            cursor = self._cursors[slot]
            if cursor.length and (cursor.run_for > original) != (cursor.final_length(span) > original):
                stale[slot] = Span(cursor.keys, following=len(span) + span.following)
                self._cursors[slot] = Cursor()
        if stale:
            self.extend(stale)

    def _needs_state(self) -> bool:
        return any(cursor.length for cursor in self._cursors) or self._snapshots.any_resident

    def _plan(self, spans: Mapping[int, Span], decodable: Container[int]) -> Iterator[_Run]:
        """Yield the prefill runs, then one decode run for those `decodable` slots that get one text token."""
        steps = {
            s: span for s, span in spans.items() if s in decodable and len(span) == 1 and not span.images
        }
        if len(steps) < len(spans):
            prompts = {slot: span for slot, span in spans.items() if slot not in steps}
            for group in [{slot: prompts[slot]} for slot in prompts] if self.prefills_singly else [prompts]:
                for together in _cut(group, self.chunk_length, self._feeds.image_capacity):
                    for chunks in self._separate_images(together):
                        longest = max(map(len, chunks.values()))
                        seq_len = self.chunk_length if self._spec.static_shapes else longest
                        batch = list(chunks) if self.prefills_singly else self._batch(chunks)
                        yield _Run(self._prefill, batch, chunks, seq_len)
        if steps:
            yield _Run(self._decode, self._batch(steps), steps, 1)

    def _batch(self, slots: Collection[int]) -> range:
        return range(min(slots), max(slots) + 1) if self.skips_idle_slots else range(self.slots)

    def _separate_images(self, chunks: dict[int, Span]) -> list[dict[int, Span]]:
        """Give text that contains the image token a run of its own, or it would take an image's features."""
        if (vision := self._spec.interface.vision) is None or not any(c.images for c in chunks.values()):
            return [chunks]
        text = {s: c for s, c in chunks.items() if not c.images and vision.image_token_id in c.token_ids}
        return [{s: c for s, c in chunks.items() if s not in text}, text] if text else [chunks]

    def _execute(self, run: _Run, logits: Logits, *, hand_over: bool) -> dict[int, np.ndarray]:
        if run.session is not self._holder:
            self._move_state(run.session)
        num_logits = max(map(len, run.chunks.values())) if logits == "all" else 1
        feeds = self._feeds.tokens(run.batch, run.chunks, self._cursors, run.seq_len, num_logits)
        feeds |= self._feeds.images(run.chunks, first_run=not self._has_run)
        rows = run.session.run(feeds, fetch_state=hand_over)["logits"]
        self._has_run = True
        results = {}
        for slot, chunk in run.chunks.items():
            self._cursors[slot] = self._cursors[slot].after(chunk)
            results[slot] = rows[run.batch.index(slot), -len(chunk) :]
        return results

    def _move_state(self, session: Session) -> None:
        if self._needs_state():
            session.write_state(self._holder.read_state([port.name for port in self._spec.interface.states]))
        self._holder.forget_state()
        self._holder, self._has_run = session, False


def _tokens_kept(state: Port, max_length: int) -> int:
    """Return how many tokens a state takes before a new one destroys something of the old ones."""
    if state.state == "window":
        return int(state.shape[POSITION_AXIS])
    return max_length if state.state == "full" else 0


def _cut(spans: Mapping[int, Span], length: int, images: int | None = None) -> Iterator[dict[int, Span]]:
    """Yield the first chunk of every span, then the next, until all have ended."""
    for chunks in zip_longest(*(span.chunks(length, images) for span in spans.values())):
        yield {slot: chunk for slot, chunk in zip(spans, chunks, strict=True) if chunk is not None}
