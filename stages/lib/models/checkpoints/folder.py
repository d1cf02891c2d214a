"""A checkpoint in a local folder, and the interface that every checkpoint has."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

from stages.errors import InputError, StageError
from stages.lib.models.checkpoints.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    MODULE_WEIGHTS,
    TEMPLATE_FOLDER,
    is_gguf,
    portable_name,
    refuse_lfs_pointer,
    select_files,
)
from stages.progress import Progress

Stamp = tuple[int, int, int, int]
"""A file's size, inode and times of change. A write to the file changes its stamp."""


class Memo(Protocol):
    """A store for what is slow to work out again. Its values are JSON, and it may forget any of them."""

    def file_digest(self, path: Path, progress: Progress) -> str: ...

    def get(self, key: str) -> Any | None: ...

    def set(self, key: str, value: Any) -> None: ...


@dataclass(frozen=True)
class Location:
    """Where a checkpoint or an adapter is asked for."""

    source: str
    """A folder, a GGUF file or a Hub id."""
    revision: str | None = None
    subfolder: str | None = None
    gguf_file: str | None = None
    """The name of a file in that subfolder."""

    @property
    def reference(self) -> str:
        """`Owner/Name@revision`, under which a lock file keeps the commit."""
        return f"{self.source}@{self.revision or 'main'}"

    def within(self, name: str) -> str:
        """Return a file's path from the top of the repository."""
        return PurePosixPath(self.subfolder or "", name).as_posix()

    def __str__(self) -> str:
        inner = self.within(self.gguf_file or "")
        return f"{self.source.rstrip('/')}/{inner}" if self.subfolder or self.gguf_file else self.source


@dataclass(frozen=True)
class Checkpoint:
    """A model's files, each known by its SHA-256, and the way to reach them."""

    label: str
    location: Location
    revision: str | None
    """The commit, if the files come from the Hub."""
    files: dict[str, str]
    weights: dict[str, str]
    root: Path
    sizes: dict[str, int]
    stamps: dict[str, Stamp]
    """The stamps of the files that were hashed when the checkpoint was opened."""

    @property
    def parts(self) -> tuple["Checkpoint", ...]:
        """The base model, and then the adapter if there is one."""
        return (self,)

    @property
    def commits(self) -> dict[str, str]:
        """The commit that each reference to the Hub meant."""
        return {part.location.reference: part.revision for part in self.parts if part.revision}

    @property
    def is_adapter(self) -> bool:
        """Whether this is an adapter alone, without its base."""
        return bool(self.weights) and all(name in ADAPTER_WEIGHTS for name in self.weights)

    @property
    def gguf_file(self) -> str | None:
        """The first of the files, if the weights are in GGUF."""
        return min(filter(is_gguf, self.weights), default=None)

    @property
    def portable_weights(self) -> dict[str, str]:
        """The digests of the weight files, under names that renaming a GGUF file does not change."""
        return {portable_name(name): digest for name, digest in self.weights.items()}

    def download_bytes(self) -> int:
        """Return the bytes that reading all the weights would still download."""
        return sum(self.sizes[name] for name in self.weights if not (self.root / name).exists())

    def path(self, name: str, progress: Progress) -> Path:
        """Return the path of a local file that has the digest in `files` or `weights`."""
        return self.root / name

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


def names_in(root: Path) -> set[str]:
    """Return a folder's files, and the templates, configs and weights in the folders directly under it."""
    names = CONFIG, ADAPTER_CONFIG, *MODULE_WEIGHTS, "*.gguf"
    patterns = f"{TEMPLATE_FOLDER}/*", *(f"*/{name}" for name in names)
    inner = (path for pattern in patterns for path in root.glob(pattern))
    return {path.relative_to(root).as_posix() for path in (*root.iterdir(), *inner) if path.is_file()}


def open_folder(
    root: Path,
    location: Location,
    memo: Memo,
    progress: Progress,
    *,
    gguf_file: str | None = None,
    as_adapter: bool = False,
) -> Checkpoint:
    """Open the checkpoint in a folder, and identify each of its files by content."""
    try:
        small, weights = select_files(
            str(root), names_in(root), root.joinpath, gguf_file=gguf_file, as_adapter=as_adapter
        )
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
        label=str(location),
        location=location,
        revision=None,
        files={name: digests[name] for name in small},
        weights={name: digests[name] for name in weights},
        root=root,
        sizes={name: stamp[0] for name, stamp in stamps.items()},
        stamps=stamps,
    )
