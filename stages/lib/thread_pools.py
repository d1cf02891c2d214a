"""Makes the threads of torch and NumPy fit the cores that this process has, while a stage computes.

Left alone, each library starts a thread for every core of the host, and those threads spin while they wait.
On a busy machine they spin on the very cores that the awaited thread needs. Environment variables would
change that only before the libraries load, which is too late in a program that uses our API.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from stages.lib.cores import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")


def on_all_cores(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return the result for each item. This pays for work in NumPy, which lets other threads run."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list((pool.map if len(items) > 1 else map)(work, items))


@contextmanager
def considerate_threads() -> Iterator[None]:
    """Limit the libraries that are loaded by now, and put them back afterwards. It also decorates."""
    with ExitStack() as undo:
        pools = ThreadpoolController()
        # NumPy's OpenBLAS spins for a long time after each product, and ours are few and small.
        undo.enter_context(pools.select(threading_layer="pthreads").limit(limits=1))
        if torch := sys.modules.get("torch"):
            if (threads := torch.get_num_threads()) > (cores := usable_cores()):
                undo.callback(torch.set_num_threads, threads)
                torch.set_num_threads(cores)
            if min(threads, cores) > 1:
                for openmp in pools.select(prefix="libgomp").lib_controllers:
                    undo.enter_context(_short_spins(openmp.dynlib))
        yield


@contextmanager
def _short_spins(openmp: ctypes.CDLL) -> Iterator[None]:
    """Make GNU OpenMP's threads spin 100 times before they sleep, and not 300,000 times.

    It does so whenever it has more threads than the machine has cores, as its manual says of GOMP_SPINCOUNT.
    So we keep a spare team asleep. The team ends with the thread that started it.
    """
    nothing = ctypes.CDLL(None).free  # Each member of the team calls it with a null pointer.
    with ThreadPoolExecutor(1, "spare-team") as leader:
        leader.submit(openmp.GOMP_parallel, nothing, None, os.cpu_count() or 1, 0).result()
        yield
