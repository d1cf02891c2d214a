"""The store finds an artifact in the cache's folders, checks it, and keeps gc from it while it is used."""

import contextlib
import os
import stat
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pipeline.engine.cache.format1 import belongs_at, read_manifest
from pipeline.engine.cache.index import Index, nearest_existing
from pipeline.engine.cache.locks import Lock, allow_open_files
from pipeline.engine.cache.manifest import MANIFEST, UNFINISHED, File
from pipeline.engine.cache.recipes import Recipes
from stages.errors import InputError
from stages.progress import Progress
from stages.records import NewerFormatError, RecordError

STATE = "_state"
RECORDS = "_records"
GENERATED = "miniatures"
"""The folder under `_state` of the inputs that were generated here, and the name of its lock."""

_open_here = Counter[str]()


@dataclass(frozen=True)
class Condition:
    state: Literal["whole", "absent", "damaged", "newer"]
    problem: str = ""


class Store:
    """Whatever is held stays in the cache until the store is closed."""

    def __init__(self, root: Path, progress: Progress) -> None:
        if not (existing := nearest_existing(root)).is_dir():
            raise InputError(f"The cache cannot be at {root}: {existing} is a file. Give another cache.dir.")
        self.root = root
        self.state = root / STATE
        self.generated = self.state / GENERATED
        self.logs = self.state / "logs"
        self.uses = self.state / "used"
        self.recipes = Recipes(root / RECORDS / "recipes")
        self.provenance = root / RECORDS / "provenance"
        """Holds what the engine's caller records of an artifact, as `<digest>.json`."""
        self.index = Index(self.state / "index", progress)
        self.progress = progress
        self._held: dict[str, Lock] = {}
        self._holding = threading.Lock()

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].release()
        self.index.close()

    def lock(self, name: str, purpose: Literal["use", "build"]) -> Lock:
        return Lock(self.state / "locks" / f"{name}.{purpose}")

    def hold(self, digest: str) -> None:
        """Keep gc from the artifact with this digest, whether or not it exists yet."""
        with self._holding:
            if digest not in self._held:
                allow_open_files(len(self._held))
                self._held[digest] = self.lock(digest, "use").acquire(self.progress, "gc", shared=True)

    @contextlib.contextmanager
    def turn(self, name: str, label: str) -> Iterator[None]:
        """Wait until no other process writes under this key or digest, and let none begin."""
        other = f"another process that is writing {label} ({name})"
        with (
            self.lock(name, "use").acquire(self.progress, "gc", shared=True),
            self.lock(name, "build").acquire(self.progress, other, shared=False),
        ):
            yield

    @contextlib.contextmanager
    def opened(self, path: str) -> Iterator[None]:
        """Tell this process's other stores that the artifact's files are open."""
        # A program that nobody closed ends this after Python has cleared our globals, and pathlib's.
        counts, folder = _open_here, os.fspath(self.root / path)
        counts[folder] += 1
        try:
            yield
        finally:
            counts[folder] -= 1

    def is_open_here(self, path: str) -> bool:
        return _open_here[os.fspath(self.root / path)] > 0

    def mark_used(self, digest: str) -> None:
        """A file's time records the use, since every user and machine that shares the cache can see that."""
        with contextlib.suppress(OSError):  # The cache may be read-only, or full.
            self.uses.mkdir(parents=True, exist_ok=True)
            (self.uses / digest).touch()

    def last_use(self, digest: str) -> float | None:
        try:
            return (self.uses / digest).stat().st_mtime
        except OSError:
            when = self.index.get(f"used:{digest}")  # Format 1 kept it there.
            return when if isinstance(when, float) else None

    def examine(self, path: str, *, thorough: bool = False) -> Condition:
        """Check an entry by its files' stamps, or if `thorough` by all their bytes."""
        folder = self.root / path
        try:
            manifest = read_manifest(folder / MANIFEST)
        except FileNotFoundError:
            lost = _has_lost_manifest(folder)
            return Condition("damaged", "its manifest is missing") if lost else Condition("absent")
        except NewerFormatError as error:
            return Condition("newer", str(error))
        except (RecordError, IsADirectoryError) as error:
            return Condition("damaged", f"its manifest cannot be read ({error})")
        if not belongs_at(manifest, path):
            return Condition("damaged", "its manifest belongs to another entry")
        for name, file in manifest.files.items():
            if problem := self._problem(folder / name, file, thorough):
                return Condition("damaged", f"{name} {problem}")
        return Condition("whole")

    def _problem(self, path: Path, file: File, thorough: bool) -> str | None:
        try:
            status = os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return "is missing"
        if not stat.S_ISREG(status.st_mode):
            return "is not a plain file"
        if status.st_size != file.size:
            return f"has {status.st_size} bytes, not {file.size}"
        if not thorough and self.index.known_digest(path) == file.sha256:
            return None
        digest = self.index.fresh_digest(path, self.progress)
        if digest != file.sha256:
            self.index.remember_digest(status, digest)
            return "has changed"
        return None


def _has_lost_manifest(folder: Path) -> bool:
    """Tell such a folder from one that is being filled or emptied, or that only holds other entries."""
    names = {path.name for path in folder.glob("*") if path.is_file()}
    return bool(names) and not names & {MANIFEST, UNFINISHED}
