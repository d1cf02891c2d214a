"""The files that hold a graph's weights. They are laid out first, and then streamed."""

import hashlib
import math
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from stages.lib.cores import usable_cores
from stages.lib.ir.interface import WEIGHTS_FILE, weights_file
from stages.lib.ir.weight_source import WeightSource
from stages.lib.ir.weight_table import StoredWeight, WeightTable
from stages.lib.ir.weights import Batch, Weight
from stages.lib.quantize.blocks import Parts, Shape
from stages.lib.quantize.schemes import Scheme
from stages.progress import Advance, Progress

MAX_FILE_BYTES = 10 * 2**30
"""Vendors' compilers are known to read files of this size. A larger tensor gets a file to itself."""
_ALIGNMENT = 64
_PAGE = 4096
"""A large tensor starts on a page, so that a runtime can map it."""
_ELEMENTS_IN_FLIGHT = 1 << 27
_MAX_THREADS = 16
_SPOOL_BYTES = 1 << 25


@dataclass(frozen=True)
class Region:
    """The bytes of a file that one tensor takes."""

    suffix: str
    dtype: np.dtype
    shape: Shape
    file: int
    offset: int

    @property
    def length(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class DataFile:
    """Collects the weights that lowerings ask for, and then writes them."""

    def __init__(self, weights: Iterable[Weight] = ()) -> None:
        self.weights: dict[Weight, list[Region]] = {}
        self._sizes = [0]
        for weight in weights:
            self.place(weight)

    def place(self, weight: Weight) -> list[Region]:
        """Return where the weight's tensors will lie. A weight that is asked for twice is stored once."""
        if weight not in self.weights:
            self.weights[weight] = [self._append(suffix, *tensor) for suffix, tensor in weight.layout.items()]
        return self.weights[weight]

    def _append(self, suffix: str, dtype: np.dtype, shape: Shape) -> Region:
        end, elements = self._sizes[-1], math.prod(shape)
        offset = end + -end % _alignment(shape)
        if offset and offset + elements * dtype.itemsize > MAX_FILE_BYTES:
            self._sizes.append(offset := 0)
        region = Region(suffix, dtype, shape, len(self._sizes) - 1, offset)
        self._sizes[-1] = offset + region.length
        return region

    def table(self) -> WeightTable:
        """Return the record by which the weights can be read back."""
        return WeightTable(
            tuple(
                StoredWeight(weight, tuple(each.offset for each in own), tuple(each.file for each in own))
                for weight, own in self.weights.items()
            )
        )

    def write(self, folder: Path, source: WeightSource, progress: Progress) -> dict[str, str]:
        """Write the files from start to end, and return the SHA-256 of each by its name."""
        batches = {weight: list(weight.batches(source)) for weight in self.weights}
        with (
            progress.task("Writing weights", sum(self._sizes), "bytes") as advance,
            closing(_Sink(folder, advance)) as sink,
            closing(_in_order(batch for own in batches.values() for batch in own)) as results,
        ):
            for weight, regions in self.weights.items():
                _write_weight(sink, regions, (next(results) for _ in batches[weight]), str(folder))
        return {name: digest.hexdigest() for name, digest in sink.digests.items()}


def most_bytes(shape: Shape, scheme: Scheme) -> int:
    """Return the most that a weight can add to a data file, with the padding before its tensors."""
    layout = scheme.layout(shape).values()
    return sum(math.prod(dims) * dtype.itemsize + _alignment(dims) for dtype, dims in layout)


def _alignment(shape: Shape) -> int:
    return _PAGE if math.prod(shape) >= 16 * _PAGE else _ALIGNMENT


class _Sink:
    def __init__(self, folder: Path, advance: Advance) -> None:
        self.digests: dict[str, Any] = {}
        self._folder, self._advance = folder, advance
        self._open(WEIGHTS_FILE)

    def write(self, data: Any) -> None:
        self._digest.update(data)
        self._advance(self._file.write(data))

    def move_to(self, region: Region) -> None:
        if (name := weights_file(region.file)) not in self.digests:
            self.close()
            self._open(name)
        self.write(bytes(region.offset - self._file.tell()))

    def close(self) -> None:
        self._file.close()

    def _open(self, name: str) -> None:
        self._file = (self._folder / name).open("wb")
        self._digest = self.digests[name] = hashlib.sha256()


def _write_weight(sink: _Sink, regions: list[Region], pieces: Iterable[Parts], scratch: str) -> None:
    """Write the first tensor as it comes. The others are spooled until it ends."""
    with ExitStack() as stack:
        spools = [stack.enter_context(SpooledTemporaryFile(_SPOOL_BYTES, dir=scratch)) for _ in regions[1:]]
        sink.move_to(regions[0])
        for first, *later in pieces:
            sink.write(_bytes(first))
            for spool, part in zip(spools, later, strict=True):
                spool.write(_bytes(part))
        for spool, region in zip(spools, regions[1:], strict=True):
            sink.move_to(region)
            spool.seek(0)
            while data := spool.read(_SPOOL_BYTES):
                sink.write(data)


def _bytes(array: np.ndarray) -> memoryview:
    """An array of bf16 has no buffer of its own."""
    return array.reshape(-1).view(np.uint8).data


def _in_order(batches: Iterable[Batch]) -> Generator[Parts, None, None]:
    """Run batches on all cores, only so far ahead of the reader that memory stays bounded."""
    threads = min(usable_cores(), _MAX_THREADS)
    pending: deque[tuple[int, Future[Parts]]] = deque()
    # Merging an adapter calls BLAS, whose own threads would spin against these.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(threads) as pool:
        for batch in batches:
            while pending and (
                len(pending) > 2 * threads
                or batch.elements + sum(n for n, _ in pending) > _ELEMENTS_IN_FLIGHT
            ):
                yield pending.popleft()[1].result()
            pending.append((batch.elements, pool.submit(batch.run)))
        while pending:
            yield pending.popleft()[1].result()
