"""Spreads a program's weights over the NUMA nodes that its threads run on.

A file is cached on the node of the thread that wrote or first read it. Decoding would then have the bandwidth
of that one node. Threads take each other's work and may move, so no weight has a home: stripes take turns.
"""

import ctypes
import mmap
import platform
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from stages.lib.cores import core_folders

STRIPE = 2 << 20
"""This is the largest piece in which Linux caches a file, and such a piece moves as a whole."""
_WINDOW = 32 * STRIPE
_MOVE_PAGES = {"x86_64": 279, "aarch64": 239}
"""The number of the system call, for which the C library has no function."""
_UNSHARED_PAGES = 2


def spread_weights(files: Iterable[Path], threads: int) -> None:
    """Move the files' pages, if so many threads do not fit one node. This reads the files whole."""
    cores = Counter(int(node.name[4:]) for core in core_folders() for node in core.glob("node[0-9]*"))
    if len(cores) < 2 or threads <= max(cores.values()) or platform.machine() not in _MOVE_PAGES:
        return
    import psutil

    sizes = {path: path.stat().st_size for path in files}
    if sum(sizes.values()) < psutil.virtual_memory().available:
        for path, size in sizes.items():
            for offset in range(0, size, _WINDOW):
                if move_stripes(path, offset, min(size - offset, _WINDOW), sorted(cores)) is None:
                    return


def move_stripes(path: Path, offset: int, length: int, nodes: Sequence[int]) -> np.ndarray | None:
    """Return each page's node afterwards, or None if the system forbids moving pages, as containers may.

    A page that another process has mapped stays where it is, and gets a negative number.
    """
    with path.open("rb") as file:
        mapped = np.frombuffer(mmap.mmap(file.fileno(), length, prot=mmap.PROT_READ, offset=offset), np.uint8)
    mapped[:: mmap.PAGESIZE].max()  # Only a page that has been touched can move.
    starts = np.arange(0, length, mmap.PAGESIZE)
    pages, found = mapped.ctypes.data + starts, np.empty(len(starts), np.int32)
    wanted = np.array(nodes, np.int32)[(offset + starts) // STRIPE % len(nodes)]
    arguments = 0, len(pages), pages.ctypes.data, wanted.ctypes.data, found.ctypes.data, _UNSHARED_PAGES
    status = ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_MOVE_PAGES[platform.machine()], *arguments)))
    return found if status >= 0 else None
