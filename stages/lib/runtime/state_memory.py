"""Allocates state on the host, so that the memory in use follows the tokens that were written."""

import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike


def zeroed_state(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Return zeros that take memory only where they are written, one small page at a time.

    `np.zeros` asks for huge pages, so one token would take 2 MiB in every head of every layer.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"Cannot reserve {size} bytes of state.") from error
    with suppress(AttributeError, OSError):  # This system has no huge pages.
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.ndarray(shape, dtype, pages)


def give_back(memory: mmap.mmap, start: int, size: int) -> None:
    """Return to the system the pages that lie wholly within these bytes. On Arm a page may have 64 KiB."""
    first, end = start + -start % mmap.PAGESIZE, start + size - (start + size) % mmap.PAGESIZE
    if first < end:  # macOS takes MADV_DONTNEED as a mere hint.
        memory.madvise(mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED, first, end - first)
