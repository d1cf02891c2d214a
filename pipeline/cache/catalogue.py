"""A walk over the whole cache, for the commands that look at all of it. A build never makes one."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pipeline.cache.manifest import (
    ENTRY_NAME,
    MANIFEST,
    UNFINISHED,
    Manifest,
    ManifestError,
    NewerFormatError,
)
from pipeline.cache.origins import Origin, last_use, read_origin
from pipeline.cache.store import SCRATCH_NAME, STATE, Store
from stages.errors import InputError


@dataclass(frozen=True)
class Entry:
    place: PurePosixPath
    key: str
    manifest: Manifest | None
    """None if it cannot be read, and then `problem` says why."""
    problem: str
    newer: bool
    origin: Origin | None
    last_use: float

    @property
    def size(self) -> int:
        return self.manifest.size if self.manifest else 0

    @property
    def needs(self) -> list[PurePosixPath]:
        return [self.place.parent, *(self.origin.needs if self.origin else [])]


@dataclass(frozen=True)
class Catalogue:
    entries: list[Entry] = field(default_factory=list)
    """Each before those inside it."""
    debris: list[tuple[str, PurePosixPath]] = field(default_factory=list)
    """What interrupted work left, by the key whose locks guard it."""

    def find(self, name: str) -> Entry:
        """By the start of a key, or by a folder's name or path."""
        last = Path(name.removesuffix("/").removesuffix("/qpc")).name
        found = [
            entry
            for entry in self.entries
            if last and (entry.key.startswith(last) or entry.place.name == last)
        ]
        if len(found) != 1:
            count = f"{len(found)} entries match" if found else "No entry matches"
            raise InputError(f"{count} {name!r}. Give a key or a folder name from `cache ls`.")
        return found[0]


def read_catalogue(store: Store) -> Catalogue:
    catalogue = Catalogue()
    for section in subfolders(store.root):
        if section != STATE:
            _walk(store, PurePosixPath(section), catalogue)
    return catalogue


def subfolders(folder: Path) -> Iterator[str]:
    try:
        with os.scandir(folder) as items:
            yield from sorted(item.name for item in items if item.is_dir(follow_symlinks=False))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return


def _walk(store: Store, parent: PurePosixPath, catalogue: Catalogue) -> None:
    for name in subfolders(store.root / parent):
        place = parent / name
        if scratch := SCRATCH_NAME.fullmatch(name):
            catalogue.debris.append((scratch["key"], place))
        elif named := ENTRY_NAME.fullmatch(name):
            if entry := _read_entry(store, place, named["key"]):
                catalogue.entries.append(entry)
            elif _is_abandoned(store.root / place):
                catalogue.debris.append((named["key"], place))
            _walk(store, place, catalogue)


def _read_entry(store: Store, place: PurePosixPath, key: str) -> Entry | None:
    path = store.root / place / MANIFEST
    manifest, problem, newer = None, "", False
    try:
        written = path.stat().st_mtime
        manifest = Manifest.read(path)
    except OSError:
        return None
    except ManifestError as error:
        problem, newer = str(error), isinstance(error, NewerFormatError)
    if manifest and manifest.key != key:
        manifest, problem = None, "its manifest belongs to another entry"
    return Entry(
        place, key, manifest, problem, newer, read_origin(store, key), last_use(store, key) or written
    )


def _is_abandoned(folder: Path) -> bool:
    try:
        return (folder / UNFINISHED).exists() or not any(folder.iterdir())
    except OSError:
        return False
