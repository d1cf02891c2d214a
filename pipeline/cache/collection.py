"""Garbage collection: least recently used first, and only what the cache itself wrote."""

import contextlib
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pipeline.cache.catalogue import Entry, read_catalogue, subfolders
from pipeline.cache.locks import Lock
from pipeline.cache.manifest import MANIFEST
from pipeline.cache.origins import origins_folder, read_origin
from pipeline.cache.store import SCRATCH_NAME, Store, empty_entry

MINIATURES = "miniatures"
"""The name of the locks that guard that folder."""
_OURS = re.compile(r"\b[0-9a-f]{16}\b")
"""Whatever we keep under _state has a key in its name."""


@dataclass(frozen=True)
class Collected:
    removed: list[Entry]
    kept: list[Entry]
    in_use: list[Entry]
    debris: list[PurePosixPath]


def collect(store: Store, *, max_size: int | None, max_age_s: float | None, dry_run: bool) -> Collected:
    catalogue = read_catalogue(store)
    entries = {entry.place: entry for entry in catalogue.entries}
    in_use = [entry for entry in entries.values() if not _is_free(store, entry.key)]
    newer = {entry.place for entry in entries.values() if entry.newer}
    unknown = [
        entry for entry in entries.values() if entry.manifest is None or newer & {*entry.place.parents}
    ]
    keep = _choose(entries, [*in_use, *unknown], max_size, max_age_s)
    debris = []
    for key, place in reversed(catalogue.debris):
        with _alone(store, key) as free:
            if free and (dry_run or _remove_debris(store, place)):
                debris.append(place)
    removed = []
    # Dependants go first, so that if one has just come into use, what it needs is still there.
    for entry in sorted(entries.values(), key=lambda entry: -len(entry.place.parts)):
        if entry.place in keep:
            continue
        with _alone(store, entry.key) as free:
            if not free:
                in_use.append(entry)
                keep |= _with_needs(entries, [entry])
                continue
            removed.append(entry)
            if not dry_run:
                empty_entry(store.root / entry.place)
                _remove_empty_folders(store, entry.place)
    kept = [entry for entry in entries.values() if entry.place in keep]
    if not dry_run:
        _tidy_state(store)
    return Collected(removed, kept, in_use, debris)


def _choose(
    entries: Mapping[PurePosixPath, Entry], pinned: list[Entry], max_size: int | None, max_age_s: float | None
) -> set[PurePosixPath]:
    keep = _with_needs(entries, pinned)
    size = sum(entries[place].size for place in keep)
    now = time.time()
    for entry in sorted(
        entries.values(), key=lambda entry: (-entry.last_use, len(entry.place.parts), entry.size)
    ):
        added = _with_needs(entries, [entry]) - keep
        size += sum(entries[place].size for place in added)
        too_old = max_age_s is not None and now - entry.last_use > max_age_s
        if too_old or (max_size is not None and size > max_size):
            break
        keep |= added
    return keep


def _with_needs(entries: Mapping[PurePosixPath, Entry], wanted: Iterable[Entry]) -> set[PurePosixPath]:
    places: set[PurePosixPath] = set()
    pending = [entry.place for entry in wanted]
    while pending:
        if (place := pending.pop()) in entries and place not in places:
            places.add(place)
            pending += entries[place].needs
    return places


@contextlib.contextmanager
def _alone(store: Store, key: str) -> Iterator[bool]:
    """Whether nobody uses the key. If so, nobody can until the block ends."""
    with store.lock(key, "use") as lock:
        yield lock.try_acquire(shared=False)


def _is_free(store: Store, key: str) -> bool:
    with _alone(store, key) as free:
        return free


def _remove_debris(store: Store, place: PurePosixPath) -> bool:
    folder = store.root / place
    if not folder.exists() or (not SCRATCH_NAME.fullmatch(place.name) and (folder / MANIFEST).exists()):
        return False  # its build has finished since the walk
    if SCRATCH_NAME.fullmatch(place.name):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        empty_entry(folder)
    _remove_empty_folders(store, place)
    return True


def _remove_empty_folders(store: Store, place: PurePosixPath) -> None:
    for folder in (place, *place.parents[:-1]):
        with contextlib.suppress(OSError):
            (store.root / folder).rmdir()


def _tidy_state(store: Store) -> None:
    """Remove the origins, miniatures, logs and locks of what is gone."""
    wanted = set()
    for path in (*_our_files(origins_folder(store)), *_our_files(store.logs)):
        key = path.name.partition(".")[0]
        with _alone(store, key) as free:
            origin = read_origin(store, key) if path.suffix == ".json" else None
            if origin and (store.root / origin.place / MANIFEST).exists():
                wanted.add(origin.miniature)
            elif free:
                path.unlink(missing_ok=True)
    with _alone(store, MINIATURES) as free:
        for name in set(subfolders(store.miniatures)) - wanted if free else ():
            if _OURS.search(name):
                shutil.rmtree(store.miniatures / name, ignore_errors=True)
        for path in _our_files(store.miniatures) if free else ():
            path.unlink(missing_ok=True)
    for path in _our_files(store.state / "locks"):
        Lock(path).remove_if_free()


def _our_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _OURS.search(path.name) and path.is_file()]
