"""The index remembers what is slow to work out again, such as files' digests. Losing it costs only time."""

import contextlib
import hashlib
import json
import os
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diskcache
from diskcache.core import MODE_RAW

from pipeline.engine.cache.manifest import SHA256
from stages.progress import Advance, Progress
from stages.user_cache import user_cache

SETTLED_NS = 2 * 10**9
"""A file younger than this could change again within one tick of its clock, and keep its stamps."""
LARGE_FILE = 32 * 2**20
BLOCK = 16 * 2**20
"""It is large, so that hashing seldom has to wait for the interpreter's lock beside a thread that imports."""
NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "glusterfs", "fuse", "9p")


class _JsonOnly(diskcache.Disk):
    """By default diskcache unpickles what it reads, and opens whatever file a row names."""

    def get(self, key: Any, raw: bool) -> Any:
        return key

    def store(self, value: Any, read: bool, key: Any = None) -> tuple[int, int, None, str]:
        return 0, MODE_RAW, None, json.dumps(value)

    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> Any:
        if mode != MODE_RAW:
            raise ValueError("a row is not JSON")
        return json.loads(value)

    def remove(self, file_path: str) -> None:
        pass


class Index:
    """A store of JSON values by name. It never raises for its own sake, and forgets instead."""

    def __init__(self, folder: Path, progress: Progress) -> None:
        self._folder = folder if _suits_sqlite(folder) else _local_stand_in(folder)
        self._progress = progress
        self._cache: diskcache.Cache | None = None
        self._lives = 2
        self._opening = threading.Lock()

    def get(self, key: str) -> Any | None:
        return self._use(lambda cache: cache.get(_text(key)))

    def set(self, key: str, value: Any) -> None:
        self._use(lambda cache: cache.set(_text(key), value))

    def close(self) -> None:
        if self._cache is not None:
            self._cache.close()

    def file_digest(self, path: Path, progress: Progress) -> str:
        return self.known_digest(path) or self.fresh_digest(path, progress)

    def known_digest(self, path: Path) -> str | None:
        name, stamps = _identity(path.stat())
        match self.get(name):
            case [known, str(digest)] if known == stamps and SHA256.fullmatch(digest):
                return digest
        return None

    def fresh_digest(self, path: Path, progress: Progress) -> str:
        started, before = time.time_ns(), path.stat()
        digest = hash_file(path, progress)
        settled = max(before.st_mtime_ns, before.st_ctime_ns) < started - SETTLED_NS
        if settled and _identity(path.stat()) == _identity(before):
            self.remember_digest(before, digest)
        return digest

    def remember_digest(self, status: os.stat_result, digest: str) -> None:
        name, stamps = _identity(status)
        self.set(name, [stamps, digest])

    def _use(self, action: Callable[[diskcache.Cache], Any]) -> Any:
        while self._lives > 0:
            try:
                return action(self._open())
            except diskcache.Timeout:
                return None
            except Exception as error:  # a damaged database fails in ways that nobody can list
                self._recover(error)
        return None

    def _open(self) -> diskcache.Cache:
        with self._opening:
            if self._cache is None:
                # diskcache and SQLite would make these 0755 and 0644, whatever the umask allows.
                self._folder.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    (self._folder / diskcache.core.DBNAME).touch(exist_ok=False)
                self._cache = diskcache.Cache(
                    str(self._folder), timeout=2, disk=_JsonOnly, size_limit=256 * 2**20, cull_limit=10
                )
            return self._cache

    def _recover(self, error: Exception) -> None:
        self._cache = None
        self._lives -= 1
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        unavailable = (
            sqlite3.SQLITE_FULL,
            sqlite3.SQLITE_BUSY,
            sqlite3.SQLITE_READONLY,
            sqlite3.SQLITE_IOERR,
        )
        if isinstance(error, OSError) or code in unavailable or self._lives == 0:
            return
        self._progress.note(
            f"The cache's index is damaged ({error}), so it is started again. Nothing is lost."
        )
        for suffix in ("", "-wal", "-shm"):
            with contextlib.suppress(OSError):
                (self._folder / f"{diskcache.core.DBNAME}{suffix}").unlink()


def hash_file(path: Path, progress: Progress, on_block: Advance = lambda _: None) -> str:
    size = path.stat().st_size
    shown = progress if size >= LARGE_FILE else Progress()
    digest, block = hashlib.sha256(), memoryview(bytearray(min(size + 1, BLOCK)))
    with path.open("rb", buffering=0) as file, shown.task(f"hashing {path.name}", size, "bytes") as advance:
        while count := file.readinto(block):
            digest.update(block[:count])
            advance(count)
            on_block(count)
    return digest.hexdigest()


def backdate(path: Path) -> None:
    """Date a new file a little earlier, so that any later write changes its stamps.

    Its digest can then be remembered at once, and the next run need not read it.
    """
    earlier = time.time_ns() - SETTLED_NS
    os.utime(path, ns=(earlier, earlier))


def nearest_existing(path: Path) -> Path:
    return next(at for at in (path, *path.parents) if os.path.exists(at))  # noqa: PTH110 (never raises)


def _identity(status: os.stat_result) -> tuple[str, list[int]]:
    return f"digest:{status.st_dev}:{status.st_ino}", [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _text(key: str) -> str:
    """SQLite refuses the lone surrogates that stand for a path's undecodable bytes."""
    return key.encode(errors="backslashreplace").decode()


def _suits_sqlite(folder: Path) -> bool:
    """SQLite must be able to write, and its locks do not work over a network."""
    try:  # Every hit comes here, and importing psutil to list the mounts would slow it.
        mounts = [
            line.split()[1:3] for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines()
        ]
    except OSError:  # This is not Linux.
        import psutil

        mounts = [[each.mountpoint, each.fstype] for each in psutil.disk_partitions(all=True)]
    kinds = {len(point): kind for point, kind in mounts if folder.is_relative_to(point.replace(r"\040", " "))}
    on_network = bool(kinds) and kinds[max(kinds)].startswith(NETWORK_FILE_SYSTEMS)
    return not on_network and os.access(nearest_existing(folder), os.W_OK)


def _local_stand_in(folder: Path) -> Path:
    return user_cache() / "_state" / f"index-{hashlib.sha256(bytes(folder)).hexdigest()[:12]}"
