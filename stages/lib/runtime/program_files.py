"""Keeps a loaded program from using files that have changed under it.

Weights are mapped and not copied, so that processes share them. A write to their file would thus change the
answers, and a read past its new end would kill the process with SIGBUS. A rename or a deletion does neither,
since an open file keeps its bytes.
"""

import ctypes
import errno
import fcntl
import os
import signal
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from stages.errors import StageError
from stages.lib.ir.interface import WEIGHTS_FILES
from stages.lib.models.facts import TOKENIZER_FOLDER
from stages.lib.runtime.bundle import Bundle

_REMEDY = "Load the program again. To update one that is in use, put it in a new folder and rename that."
_SAMPLES, _SAMPLE_BYTES = 128, 512
_NEEDS_A_SERVERS_GRANT = ("nfs", "cifs", "smb")
"""On these file systems, a refused lease does not mean that anyone is writing."""

# Python's own wrappers would release the GIL, and a busy server's other threads would then delay each run.
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.lseek.argtypes, _libc.lseek.restype = (ctypes.c_int, ctypes.c_int64, ctypes.c_int), ctypes.c_int64


class ProgramFiles:
    """Holds files open from the moment that a program is loaded, and raises `StageError` if they change."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files = [_OpenFile(path.absolute()) for path in dict.fromkeys(paths)]
        self._fault: str | None = None

    @classmethod
    def weights_of(cls, folder: Path) -> Self:
        """Hold the weights of the program in this folder."""
        return cls(folder.absolute().parent.glob(WEIGHTS_FILES))

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        """Hold all that a program may read after it has been loaded."""
        paths = [bundle.model / "config.json", *(bundle.model / TOKENIZER_FOLDER).rglob("*")]
        for model in (bundle, *bundle.companions.values()):
            for name, part in model.programs.items():
                graph = part.folder / model.specs[name].graph
                paths += [graph, *part.binary.rglob("*"), *part.folder.absolute().parent.glob(WEIGHTS_FILES)]
        return cls(filter(Path.is_file, paths))

    def fault(self) -> str | None:
        """Say why the program must be loaded again, if it must. Any thread may ask."""
        if self._fault is None and (file := next((f for f in self._files if f.has_changed()), None)):
            self._fault = _overwritten(file)
        return self._fault

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Surround a run that reads mapped files. One thread at a time may do so.

        Whoever opens a file for writing waits until the block ends, where the system grants a lease. Lease or
        not, the block raises if a file has changed, so nothing that it computed is used.
        """
        try:
            for file in self._files:
                if not file.lease():
                    raise StageError(f"{file.path} is being overwritten while its program runs. {_REMEDY}")
                if file.is_cut_short():
                    raise StageError(_overwritten(file))
            yield
        finally:
            for file in self._files:
                file.end_lease()
            if fault := self.fault():
                raise StageError(fault)

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Surround code that opens the files by their paths, which may lead to another program's by now."""
        self._check_paths()
        try:
            yield
        finally:
            self._check_paths()

    def close(self) -> None:
        """Let the system free any of the files that have been deleted."""
        self._files = []

    def _check_paths(self) -> None:
        if moved := next((file for file in self._files if not file.is_at_its_path()), None):
            self._fault = (
                f"{moved.path} was replaced or removed before its program had read all that it needs. "
                "Load the program again."
            )
        if fault := self.fault():
            raise StageError(fault)


class _OpenFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._status = os.fstat(self._descriptor)
        self._sample = self._read_sample()
        self._can_lease = hasattr(fcntl, "F_SETLEASE")

    def has_changed(self) -> bool:
        before, now = self._status, os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            return True
        # A rename or a chmod moves only the ctime. So does `cp -p`, where both files carry one fixed date.
        if now.st_ctime_ns != before.st_ctime_ns and self._read_sample() != self._sample:
            return True
        self._status = now
        return False

    def is_cut_short(self) -> bool:
        return bool(_libc.lseek(self._descriptor, 0, os.SEEK_END) < self._status.st_size)

    def is_at_its_path(self) -> bool:
        try:
            return os.path.samestat(self.path.stat(), self._status)
        except OSError:
            return False

    def lease(self) -> bool:
        """Make writers wait, if the system allows that. Return False if one has the file open already."""
        if not self._can_lease:
            return True
        # A waiting writer is announced with SIGIO, which would end the process. SIGURG is ignored.
        _libc.fcntl(self._descriptor, fcntl.F_SETSIG, signal.SIGURG)
        if _libc.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK) == 0:
            return True
        if ctypes.get_errno() == errno.EAGAIN and not self._is_remote():
            return False
        self._can_lease = False  # The file is another user's, or its file system has no leases.
        return True

    def end_lease(self) -> None:
        if self._can_lease:
            _libc.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def _is_remote(self) -> bool:
        import psutil

        mounts = psutil.disk_partitions(all=True)
        remote = (mount.mountpoint for mount in mounts if mount.fstype.startswith(_NEEDS_A_SERVERS_GRANT))
        return any(map(self.path.resolve().is_relative_to, remote))

    def _read_sample(self) -> list[bytes]:
        size = self._status.st_size
        starts = range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES))
        return [os.pread(self._descriptor, _SAMPLE_BYTES, start) for start in starts]


def _overwritten(file: _OpenFile) -> str:
    return f"{file.path} was overwritten after its program had been loaded. {_REMEDY}"
