"""An outside input is something that a stage reads and no stage wrote. It counts by its content."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

from pipeline.engine.cache.store import Store
from stages.errors import InputError, StageError

MAX_FILES = 10_000


class OutsideInput(Protocol):
    @property
    def value(self) -> object:
        """What the stage's function is given."""

    @property
    def digests(self) -> Mapping[str, Mapping[str, str]]:
        """Sections of the recipe, each of which maps names to their SHA-256 or their revision."""

    def check_unchanged(self) -> None:
        """Raise if a file has changed since it was hashed."""

    def open_again(self, store: Store) -> Self:
        """Open the same input on another machine, or raise if it has other contents there."""


@dataclass(frozen=True)
class OutsideFiles:
    """The files and folders that a task names."""

    value: Mapping[str, Path]
    digests: Mapping[str, Mapping[str, str]]
    stamps: Mapping[Path, tuple[int, int, int] | None]

    @classmethod
    def open(cls, named: Mapping[str, Path], store: Store) -> Self:
        named = {name: path.absolute() for name, path in named.items()}
        try:
            paths = {
                (name / path.relative_to(top)).as_posix(): path
                for name, top in named.items()
                for path in _files_in(top)
            }
            stamps = {path: _stamp(path) for path in paths.values()}
            digests = {name: store.index.file_digest(path, store.progress) for name, path in paths.items()}
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from error
        return cls(named, {"outside": digests}, stamps)

    def check_unchanged(self) -> None:
        for path, stamp in self.stamps.items():
            if _stamp(path) != stamp:
                raise StageError(f"{path} changed during the build. Build again once nothing writes to it.")

    def open_again(self, store: Store) -> Self:
        own = self.open(self.value, store)
        if own.digests != self.digests:
            raise StageError(
                f"{', '.join(map(str, self.value.values()))} has other contents on {os.uname().nodename}. "
                "Give a path that is the same on every node."
            )
        return own


@dataclass(frozen=True)
class OutsideRevisions:
    """The revisions of what a stage fetches for itself. The stage must read just these, or fail."""

    value: Mapping[str, str]

    @property
    def digests(self) -> Mapping[str, Mapping[str, str]]:
        return {"revisions": self.value}

    def check_unchanged(self) -> None:
        """A revision never changes."""

    def open_again(self, store: Store) -> Self:
        return self


def _files_in(top: Path) -> list[Path]:
    if not top.is_dir():
        return [top] if top.is_file() or not top.exists() else []  # A device or a pipe has no content.
    files = []
    for path in filter(Path.is_file, top.rglob("*")):
        files.append(path)
        if len(files) > MAX_FILES:
            raise InputError(
                f"{top} holds over {MAX_FILES} files, which would all count. Name a smaller one."
            )
    return files


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_ino, status.st_mtime_ns
