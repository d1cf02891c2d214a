"""A checkpoint in a local folder, and the interface that every checkpoint has."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from stages.errors import InputError, StageError
from stages.lib.models.checkpoints.files import TEMPLATE_FOLDER, refuse_lfs_pointer, select_files
from stages.progress import Progress

Stamp = tuple[int, int, int, int]
"""A file's size, inode and times of change. A write to the file changes its stamp."""


class Memo(Protocol):
    """A store for what is slow to work out again. Its values are JSON, and it may forget any of them."""

    def file_digest(self, path: Path, progress: Progress) -> str: ...

    def get(self, key: str) -> Any | None: ...

    def set(self, key: str, value: Any) -> None: ...


@dataclass(frozen=True)
class Checkpoint:
    """A model's files, each known by its SHA-256, and the way to reach them."""

    label: str
    revision: str | None
    files: dict[str, str]
    weights: dict[str, str]
    root: Path
    sizes: dict[str, int]
    stamps: dict[str, Stamp]
    """The stamps of the files that were hashed when the checkpoint was opened."""

    def download_bytes(self) -> int:
        """Return the bytes that reading all the weights would still download."""
        return sum(self.sizes[name] for name in self.weights if not (self.root / name).exists())

    def path(self, name: str, progress: Progress) -> Path:
        """Return the path of a local file that has the digest in `files` or `weights`."""
        return self.root / name

    def folder(self, progress: Progress) -> Path:
        """Return a folder in which every file is local."""
        for name in (*self.files, *self.weights):
            self.path(name, progress)
        return self.root

    def peek(self, name: str, offset: int, size: int, progress: Progress) -> bytes:
        """Return a few bytes of a file, without fetching the rest."""
        with self.path(name, progress).open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def check_unchanged(self) -> None:
        """Raise if a file may no longer have its digest, so that nothing made from it is stored."""
        now = stamps_of(self.root, self.stamps)
        for name, stamp in self.stamps.items():
            if now.get(name) != stamp:
                raise StageError(
                    f"{self.root / name} changed during the build. Build again once nothing writes to it."
                )


def stamps_of(root: Path, names: Iterable[str]) -> dict[str, Stamp]:
    """Return the stamps of those of the named files that exist."""
    return {name: stamp_of(root / name) for name in names if (root / name).is_file()}


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def open_folder(root: Path, label: str, memo: Memo, progress: Progress) -> Checkpoint:
    """Open the checkpoint in a folder, and identify each of its files by content."""
    try:
        present = {path.name for path in root.iterdir() if path.is_file()}
        present |= {f"{TEMPLATE_FOLDER}/{path.name}" for path in root.glob(f"{TEMPLATE_FOLDER}/*.jinja")}
        small, weights = select_files(str(root), present, root.joinpath)
        names = [*small, *weights]
        stamps = stamps_of(root, names)
        for name in names:
            refuse_lfs_pointer(root / name)
        with ThreadPoolExecutor(4) as pool:
            hashed = pool.map(lambda name: memo.file_digest(root / name, progress), names)
            digests = dict(zip(names, hashed, strict=True))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or root}: {error.strerror}.") from error
    return Checkpoint(
        label=label,
        revision=None,
        files={name: digests[name] for name in small},
        weights={name: digests[name] for name in weights},
        root=root,
        sizes={name: stamp[0] for name, stamp in stamps.items()},
        stamps=stamps,
    )
