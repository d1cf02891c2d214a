"""The one file that holds a graph's weights. It is laid out first, and then streamed."""

import hashlib
import math
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import numpy as np

from stages.lib.cores import usable_cores
from stages.lib.ir.weight_source import WeightSource
from stages.lib.ir.weight_table import StoredWeight, WeightTable
from stages.lib.ir.weights import Batch, Weight
from stages.lib.quantize.blocks import Parts, Shape
from stages.progress import Advance, Progress

_ALIGNMENT = 64
_PAGE = 4096
"""A large tensor starts on a page, so that a runtime can map it."""
_ELEMENTS_IN_FLIGHT = 1 << 27
_MAX_THREADS = 16
_SPOOL_BYTES = 1 << 25


@dataclass(frozen=True)
class Region:
    """The bytes of the file that one tensor takes."""

    suffix: str
    dtype: np.dtype
    shape: Shape
    offset: int

    @property
    def length(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class DataFile:
    """Collects the weights that kernels ask for, and then writes them."""

    def __init__(self, weights: Iterable[Weight] = ()) -> None:
        self.weights: dict[Weight, list[Region]] = {}
        self.size = 0
        for weight in weights:
            self.place(weight)

    def place(self, weight: Weight) -> list[Region]:
        """Return where the weight's tensors will lie. A weight that is asked for twice is stored once."""
        if weight not in self.weights:
            self.weights[weight] = []
            for suffix, (dtype, shape) in weight.scheme.layout(weight.shape).items():
                self.size += -self.size % (_PAGE if math.prod(shape) >= 16 * _PAGE else _ALIGNMENT)
                self.weights[weight].append(region := Region(suffix, dtype, shape, self.size))
                self.size += region.length
        return self.weights[weight]

    def table(self) -> WeightTable:
        """Return the record by which the weights can be read back."""
        offsets = {weight: tuple(region.offset for region in own) for weight, own in self.weights.items()}
        return WeightTable(tuple(StoredWeight(*entry) for entry in offsets.items()))

    def write(self, path: Path, source: WeightSource, progress: Progress) -> str:
        """Write the file from start to end, and return its SHA-256."""
        batches = {weight: list(weight.batches(source)) for weight in self.weights}
        with (
            path.open("wb") as file,
            progress.task("Writing weights", self.size, "bytes") as advance,
            closing(_in_order(batch for own in batches.values() for batch in own)) as results,
        ):
            sink = _Sink(file, advance)
            for weight, regions in self.weights.items():
                _write_weight(sink, regions, (next(results) for _ in batches[weight]), str(path.parent))
        return sink.digest.hexdigest()


class _Sink:
    def __init__(self, file: IO[bytes], advance: Advance) -> None:
        self.digest = hashlib.sha256()
        self._file, self._advance = file, advance

    def write(self, data: Any) -> None:
        self.digest.update(data)
        self._advance(self._file.write(data))

    def pad_to(self, offset: int) -> None:
        self.write(bytes(offset - self._file.tell()))


def _write_weight(sink: _Sink, regions: list[Region], pieces: Iterable[Parts], scratch: str) -> None:
    """Write the first tensor as it comes. Its scales and zero points are spooled until it ends."""
    with ExitStack() as stack:
        spools = [stack.enter_context(SpooledTemporaryFile(_SPOOL_BYTES, dir=scratch)) for _ in regions[1:]]
        sink.pad_to(regions[0].offset)
        for first, *later in pieces:
            sink.write(first)
            for spool, part in zip(spools, later, strict=True):
                spool.write(part.data)
        for spool, region in zip(spools, regions[1:], strict=True):
            sink.pad_to(region.offset)
            spool.seek(0)
            while data := spool.read(_SPOOL_BYTES):
                sink.write(data)


def _in_order(batches: Iterable[Batch]) -> Generator[Parts, None, None]:
    """Run batches on all cores, only so far ahead of the reader that memory stays bounded."""
    threads = min(usable_cores(), _MAX_THREADS)
    pending: deque[tuple[int, Future[Parts]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for batch in batches:
            while pending and (
                len(pending) > 2 * threads
                or batch.elements + sum(n for n, _ in pending) > _ELEMENTS_IN_FLIGHT
            ):
                yield pending.popleft()[1].result()
            pending.append((batch.elements, pool.submit(batch.run)))
        while pending:
            yield pending.popleft()[1].result()
