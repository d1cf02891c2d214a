"""The cache's folders: finding an artifact, checking it, and putting one in place atomically."""

import contextlib
import errno
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from pipeline.cache.index import SETTLED_NS, Index, hash_file, nearest_existing
from pipeline.cache.locks import Lock
from pipeline.cache.manifest import MANIFEST, UNFINISHED, File, Manifest, ManifestError, NewerFormatError
from pipeline.graph.keys import Recipe, key_of
from stages.errors import InputError, StageError
from stages.progress import Progress

STATE = "_state"
SCRATCH_NAME = re.compile(r"\.(?P<entry>.+-(?P<key>[0-9a-f]{16}))\.[0-9a-f]{8}\.partial")


@dataclass(frozen=True)
class Found:
    state: Literal["hit", "absent", "damaged", "newer"]
    manifest: Manifest | None = None
    problem: str = ""


class Store:
    def __init__(self, root: Path, progress: Progress) -> None:
        if not (existing := nearest_existing(root)).is_dir():
            raise InputError(f"The cache cannot be at {root}: {existing} is a file. Give another cache.dir.")
        self.root = root
        self.state = root / STATE
        self.miniatures = self.state / "miniatures"
        self.logs = self.state / "logs"
        self.index = Index(self.state / "index", progress)
        self._progress = progress

    def close(self) -> None:
        self.index.close()

    def lock(self, key: str, purpose: Literal["use", "build"]) -> Lock:
        return Lock(self.state / "locks" / f"{key}.{purpose}")

    def look(self, place: PurePosixPath, *, thorough: bool = False) -> Found:
        """Check an entry by its files' stamps, or if `thorough` by all their bytes."""
        folder = self.root / place
        try:
            manifest = Manifest.read(folder / MANIFEST)
        except FileNotFoundError:
            return (
                Found("damaged", problem="its manifest is missing")
                if _has_lost_manifest(folder)
                else Found("absent")
            )
        except NewerFormatError as error:
            return Found("newer", problem=str(error))
        except (ManifestError, IsADirectoryError) as error:
            return Found("damaged", problem=str(error))
        if not place.name.endswith(manifest.key):
            return Found("damaged", problem="its manifest belongs to another entry")
        for name, file in manifest.files.items():
            if problem := self._problem(folder / name, file, thorough):
                return Found("damaged", manifest, f"{name} {problem}")
        return Found("hit", manifest)

    def _problem(self, path: Path, file: File, thorough: bool) -> str | None:
        try:
            status = path.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return "is missing"
        if not stat.S_ISREG(status.st_mode):
            return "is not a plain file"
        if status.st_size != file.size:
            return f"has {status.st_size} bytes, not {file.size}"
        if not thorough and self.index.known_digest(path) == file.sha256:
            return None
        digest = self.index.fresh_digest(path, self._progress)
        if digest != file.sha256:
            self.index.remember_digest(status, digest)
            return "has changed"
        return None

    @contextlib.contextmanager
    def scratch(self, place: PurePosixPath) -> Iterator[Path]:
        """An empty folder beside the entry's place. The caller holds the entry's build lock."""
        parent = (self.root / place).parent
        for leftover in parent.glob(f".{place.name}.*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        folder = parent / f".{place.name}.{secrets.token_hex(4)}.partial"
        try:
            try:
                folder.mkdir(parents=True)
            except FileNotFoundError:  # gc took the parent for an empty one
                folder.mkdir(parents=True)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def describe(self, folder: Path, recipe: Recipe, digests: Mapping[str, str]) -> Manifest:
        """The manifest of what a stage wrote. `digests` are those that it worked out while writing."""
        files, logs = {}, []
        for path in sorted(folder.rglob("*")):
            name, status = path.relative_to(folder).as_posix(), path.lstat()
            if stat.S_ISLNK(status.st_mode):
                raise StageError(
                    f"{recipe['stage']} wrote a link, {name}. An artifact holds only plain files."
                )
            if stat.S_ISREG(status.st_mode) and name.endswith(".log"):
                logs.append(name)
            elif stat.S_ISREG(status.st_mode):
                digest = digests.get(name) or hash_file(path, self._progress)
                files[name] = File(status.st_size, digest, bool(status.st_mode & stat.S_IXUSR))
        try:
            return Manifest.parse(Manifest(key_of(recipe), recipe, files, tuple(logs)).to_bytes())
        except ManifestError as error:
            raise StageError(f"What {recipe['stage']} wrote cannot be stored: {error}.") from error

    def publish(self, scratch: Path, place: PurePosixPath, manifest: Manifest) -> None:
        # Dated a little earlier, a file cannot be written again without its stamps changing. So its
        # digest can be remembered at once, and the next run need not read it.
        earlier = time.time_ns() - SETTLED_NS
        (scratch / MANIFEST).write_bytes(manifest.to_bytes())
        for name in (*manifest.files, MANIFEST):
            os.utime(scratch / name, ns=(earlier, earlier))
            _sync(scratch / name)
        for inner in {scratch, *((scratch / name).parent for name in manifest.files)}:
            _sync(inner)
        folder = self.root / place
        try:
            scratch.rename(folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            self._refill(folder, scratch, manifest)
        _sync(folder.parent)
        for name, file in manifest.files.items():
            self.index.remember_digest((folder / name).stat(), file.sha256)

    def _refill(self, folder: Path, scratch: Path, manifest: Manifest) -> None:
        """Replace an entry's own files, and keep the entries and anything else that lie among them."""
        empty_entry(folder)
        (scratch / MANIFEST).replace(folder / UNFINISHED)
        for name in (*manifest.files, *(log for log in manifest.logs if (scratch / log).exists())):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).replace(folder / name)
        _sync(folder)
        (folder / UNFINISHED).replace(folder / MANIFEST)


def _has_lost_manifest(folder: Path) -> bool:
    """As against a folder that is being filled or emptied, or that only holds other entries."""
    names = {path.name for path in folder.glob("*") if path.is_file()}
    return bool(names) and not names & {MANIFEST, UNFINISHED}


def empty_entry(folder: Path) -> None:
    """Remove the files that the entry's manifest lists, and no others."""
    _remove_listed(folder)
    with contextlib.suppress(FileNotFoundError):
        (folder / MANIFEST).replace(folder / UNFINISHED)
    _remove_listed(folder)


def _remove_listed(folder: Path) -> None:
    try:
        manifest = Manifest.read(folder / UNFINISHED)
        names = [*manifest.files, *manifest.logs]
    except FileNotFoundError:
        return
    except ManifestError:
        names = []
    for name in map(PurePosixPath, names):
        inner = [folder / parent for parent in name.parents[:-1]]
        if any(parent.is_symlink() for parent in inner):
            continue
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            (folder / name).unlink()
        for parent in (folder / name, *inner):
            with contextlib.suppress(OSError):
                parent.rmdir()
    (folder / UNFINISHED).unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
