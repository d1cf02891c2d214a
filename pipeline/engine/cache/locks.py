"""Locks between processes, which the system drops when their holder dies.

A digest or a key has two. `use` is shared by all who need what it names to stay, and gc takes it alone.
`build` is held by whoever writes under that name, so that the others wait and then find a hit.
"""

import errno
import fcntl
import os
import resource
import time
from pathlib import Path
from typing import Self

from stages.progress import Progress

POLL_S = 0.02
PATIENCE_S = 0.1
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)


class Lock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def try_acquire(self, *, shared: bool) -> bool:
        while (descriptor := self._open()) is not None:
            try:
                fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                # gc unlinks a lock file while it holds it, and a lock on an unlinked file excludes nobody.
                if os.path.samestat(os.fstat(descriptor), self._path.stat()):
                    self._descriptor, descriptor = descriptor, None
                    return True
            except BlockingIOError:
                return False
            except FileNotFoundError:
                pass
            finally:
                if descriptor is not None:
                    os.close(descriptor)
        return True

    def acquire(self, progress: Progress, reason: str, *, shared: bool) -> Self:
        """Wait as long as it takes. `reason` completes the phrase "Waiting for ..."."""
        patience = time.monotonic() + PATIENCE_S
        while not self.try_acquire(shared=shared):
            if time.monotonic() > patience:
                progress.note(f"Waiting for {reason}.")
                patience = float("inf")
            time.sleep(POLL_S)
        return self

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def remove_if_free(self) -> None:
        if self.try_acquire(shared=False):
            with self:
                self._path.unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _open(self) -> int | None:
        """Return the lock file's descriptor, or None on a read-only cache that has no such file."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            return os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            if error.errno not in _READ_ONLY:
                raise
        try:
            return os.open(self._path, os.O_RDONLY)
        except (FileNotFoundError, PermissionError):
            return None


def allow_open_files(count: int) -> None:
    """A sweep holds one descriptor per artifact, and macOS starts a process with 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count + 256:
        wanted = count + 1024
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
