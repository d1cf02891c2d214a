"""A shipped prefix is the state after a conversation's opening, which a build computed and stored.

It becomes a snapshot like any other, within the budget. If that is dropped for lack of room, it is read from
its file again when a request would start from it.
"""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from stages.errors import InputError, StageError
from stages.lib.runtime.program_files import ProgramFiles
from stages.lib.runtime.scheduling.prefixes import SHIPPED
from stages.lib.runtime.scheduling.scheduler import RequestScheduler
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.spans import Span
from stages.lib.runtime.state.allocator import PrefixKey, Snapshot
from stages.lib.runtime.state.cursor import Cursor
from stages.progress import Advance
from stages.records import Record

STATE_FILE = "state.bin"
"""The bytes of the runner's arrays, one after another. The program says what their shapes are."""
_FINGERPRINT_TOKENS = 8
_CHUNKS_AT_ONCE = 8
"""Where prefill and decode are two programs, each call ends with a copy of the state."""


@dataclass(frozen=True)
class ShippedPrefix(Record):
    """Says which tokens the state beside it is of, and what computed it."""

    FILE = "prefix.json"
    FORMAT = 3

    name: str
    token_ids: tuple[int, ...]
    runner: str
    runner_version: str
    fingerprint: str


def compute_prefix(
    out: Path,
    sequences: Sequences,
    name: str,
    token_ids: Sequence[int],
    runner: str,
    runner_version: str,
    advance: Advance = lambda tokens: None,
) -> None:
    """Prefill the tokens, and write them and their state into the folder."""
    ShippedPrefix(name, tuple(token_ids), runner, runner_version, _fingerprint(sequences, token_ids)).write(
        out
    )
    for span in Span(token_ids).chunks(_CHUNKS_AT_ONCE * sequences.chunk_length):
        sequences.extend({0: span})
        advance(len(span))
    with (out / STATE_FILE).open("wb") as file:
        file.writelines(array.tobytes() for array in sequences.runner.state_of(0))


def _fingerprint(sequences: Sequences, token_ids: Sequence[int]) -> str:
    """Return a hash of the logits after the first few tokens, and leave the first slot empty.

    It tells apart what no name does, such as the paths that one library takes on two processors.
    """
    try:
        logits = sequences.extend({0: Span(token_ids[:_FINGERPRINT_TOKENS])})[0]
        return hashlib.sha256(logits.tobytes()).hexdigest()
    finally:
        sequences.release(0)


@dataclass(eq=False)
class _Source:
    """A prefix that this program can use. Its file stays open, so the pack may be renamed or deleted."""

    name: str
    cursor: Cursor
    key: PrefixKey
    file: BinaryIO
    guard: ProgramFiles
    snapshot: Snapshot | None = None


class ShippedPrefixes:
    """Reads shipped prefixes into a program's state. It belongs to the scheduler's thread."""

    def __init__(self, sequences: Sequences, scheduler: RequestScheduler) -> None:
        self._sequences, self._allocator, self._scheduler = sequences, sequences.allocator, scheduler
        self._sources: list[_Source] = []
        self._files = ExitStack()

    @property
    def lengths(self) -> dict[str, int]:
        return {source.name: source.cursor.length for source in self._sources}

    def open(self, folders: Iterable[Path], runner: str, runner_version: str) -> list[str]:
        """Read those that suit this program, while nothing runs. Return a note on each of the others."""
        notes = []
        for folder in folders:
            prefix, path = ShippedPrefix.read(folder), folder / STATE_FILE
            if obstacle := self._obstacle(prefix, runner, runner_version):
                notes.append(f"The prefix {prefix.name} is not used, so requests compute it. {obstacle}")
                continue
            cursor = Cursor().after(Span(prefix.token_ids))
            key = PrefixKey(SHIPPED, self._allocator.is_long(cursor.length))
            guard = self._files.enter_context(closing(ProgramFiles([path])))
            file = self._files.enter_context(path.open("rb"))
            self._sources.append(_Source(prefix.name, cursor, key, file, guard))
        for source in self._sources:
            if self._fits(source):
                self._read(source)
        return notes

    def bring_back(self) -> None:
        """Read those again that have been dropped, if a waiting request would start from them."""
        for source in [each for each in self._sources if each.snapshot not in self._allocator.snapshots]:
            if self._scheduler.awaits(source.cursor.keys, source.key) and self._make_room(source):
                try:
                    self._read(source)
                except (InputError, StageError, OSError):  # Its file has changed, so requests compute it.
                    self._sources.remove(source)

    def close(self) -> None:
        self._sources = []
        self._files.close()

    def _obstacle(self, prefix: ShippedPrefix, runner: str, runner_version: str) -> str | None:
        """Say why a prefix's state is of no use to this program, if it is not."""
        allocator, length = self._allocator, len(prefix.token_ids)
        again = "Pack it again on a machine like this one."
        if prefix.runner != runner:
            return f"Its state is from {prefix.runner}. {again}"
        if length >= allocator.max_length:
            return f"Its {length} tokens leave no room in the context. Raise ctx_len."
        if length < allocator.least_shared:
            return f"Copying state to this device pays only from {allocator.least_shared} tokens."
        if allocator.used_bytes + allocator.snapshot_bytes(length) > allocator.budget:
            return "Its state does not fit beside the slots. Raise hw.state_memory, or lower full_batch_size."
        is_same_version = prefix.runner_version == runner_version
        if not is_same_version or prefix.fingerprint != _fingerprint(self._sequences, prefix.token_ids):
            return f"Its state is from other weights, or from kernels that compute other bits. {again}"
        return None

    def _fits(self, source: _Source) -> bool:
        allocator = self._allocator
        return allocator.used_bytes + allocator.snapshot_bytes(source.cursor.length) <= allocator.budget

    def _make_room(self, source: _Source) -> bool:
        while not self._fits(source):
            if not self._scheduler.prefixes.drop_oldest(even_if_shared=not self._scheduler.running):
                return False
        return True

    def _read(self, source: _Source) -> None:
        snapshot = self._allocator.blank_snapshot(source.cursor, source.key)
        try:
            arrays = self._sequences.runner.memory_of(snapshot)
            with source.guard.reading():
                source.file.seek(0)
                is_whole = all(_fill(array, source.file) for array in arrays) and not source.file.read(1)
            if not is_whole:
                raise InputError(f"{source.file.name} is not this program's state. Build or pack it again.")
        except BaseException:
            self._allocator.drop(snapshot)
            raise
        source.snapshot = snapshot


def _fill(array: np.ndarray, file: BinaryIO) -> bool:
    return bool(file.readinto(array.view(np.uint8).data) == array.nbytes)  # type: ignore[attr-defined]
