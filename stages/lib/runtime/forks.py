"""A loaded program belongs to the process that loaded it.

A forked child inherits the program's memory, but none of its threads. Running the program there, or even
freeing it, would wait for those threads for ever. So a child may only close it, which does nothing.
"""

import ctypes
import os
from typing import TypeVar
from weakref import WeakSet

from stages.errors import InputError

Native = TypeVar("Native")
_native: WeakSet[object] = WeakSet()


class HomeProcess:
    """Remembers the process that made it."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_current(self) -> bool:
        return os.getpid() == self._pid

    def check(self) -> None:
        """Raise `InputError` in a forked child."""
        if not self.is_current:
            raise InputError(
                "The program was loaded before this process was forked, and a fork has none of its threads. "
                "Load it again in this process, or share it between threads instead."
            )


def never_freed_in_forks(native: Native) -> Native:
    """Mark an object whose destructor joins threads or frees a device, and return it."""
    _native.add(native)
    return native


def skip_exit_handlers() -> None:
    """Keep a child from running C's exit handlers, for a library whose own would wait for a lost thread.

    Python's shutdown still runs, and the exit status is kept.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # The handler that was added last is called first, with the status.
        libc.on_exit(libc._exit, None)


def _leak_inherited() -> None:
    """Add a reference that nothing holds, since Python would clear any variable as the child exits."""
    for native in _native:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(native))
    _native.clear()


os.register_at_fork(after_in_child=_leak_inherited)
