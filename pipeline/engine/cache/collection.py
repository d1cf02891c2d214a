"""Garbage collection removes the least recently used entries first, and only what the cache itself wrote."""

import contextlib
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pipeline.engine.cache.catalogue import Catalogue, Entry, read_catalogue, subfolders
from pipeline.engine.cache.format1 import ORIGINS, read_origin
from pipeline.engine.cache.locks import Lock
from pipeline.engine.cache.manifest import HASH, MANIFEST
from pipeline.engine.cache.recipes import read_record
from pipeline.engine.cache.store import GENERATED, Store
from pipeline.engine.cache.writing import SCRATCH_NAME, empty_entry

_OURS = re.compile(rf"\b{HASH.pattern}\b")
"""Whatever we keep under `_state` and `_records` has a key or a digest in its name."""


@dataclass(frozen=True)
class Collected:
    catalogue: Catalogue
    removed: list[Entry]
    kept: list[Entry]
    in_use: list[Entry]
    debris: list[PurePosixPath]


def collect(store: Store, *, max_size: int | None, max_age_s: float | None, dry_run: bool) -> Collected:
    catalogue = read_catalogue(store)
    entries = list(catalogue.entries.values())
    in_use = [entry for entry in entries if not _is_free(store, entry.digest)]
    newer = {entry.path for entry in entries if entry.is_newer}
    unknown = [entry for entry in entries if entry.manifest is None or newer & {*entry.path.parents}]
    keep = _choose(catalogue, [*in_use, *unknown], max_size, max_age_s)
    debris = []
    for name, path in reversed(catalogue.debris):
        with _alone(store, name) as free:
            if free and (dry_run or _remove_debris(store, path)):
                debris.append(path)
    removed = []
    # Dependants go first, so that if one has just come into use, what it needs is still there.
    for entry in sorted(entries, key=lambda entry: -len(_with_needs(catalogue, [entry]))):
        if entry.path in keep:
            continue
        with _alone(store, entry.digest) as free:
            if not free:
                in_use.append(entry)
                keep |= _with_needs(catalogue, [entry])
                continue
            removed.append(entry)
            if not dry_run:
                empty_entry(store.root / entry.path)
                _remove_empty_folders(store, entry.path)
    kept = [entry for entry in entries if entry.path in keep]
    if not dry_run:
        _tidy(store)
    return Collected(catalogue, removed, kept, in_use, debris)


def _choose(
    catalogue: Catalogue, pinned: list[Entry], max_size: int | None, max_age_s: float | None
) -> set[PurePosixPath]:
    """Return the paths of the entries to keep."""
    entries, now = catalogue.entries, time.time()
    keep = _with_needs(catalogue, pinned)
    size = sum(catalogue.own_size(entries[path]) for path in keep)
    for entry in sorted(entries.values(), key=lambda each: (-each.last_use, len(each.path.parts), each.size)):
        added = _with_needs(catalogue, [entry]) - keep
        size += sum(catalogue.own_size(entries[path]) for path in added)
        too_old = max_age_s is not None and now - entry.last_use > max_age_s
        if too_old or (max_size is not None and size > max_size):
            break
        keep |= added
    return keep


def _with_needs(catalogue: Catalogue, wanted: Iterable[Entry]) -> set[PurePosixPath]:
    paths: set[PurePosixPath] = set()
    pending = [entry.path for entry in wanted]
    while pending:
        if (path := pending.pop()) in catalogue.entries and path not in paths:
            paths.add(path)
            pending += [path.parent, *map(PurePosixPath, catalogue.entries[path].needs)]
    return paths


@contextlib.contextmanager
def _alone(store: Store, name: str) -> Iterator[bool]:
    """Give whether nobody uses what has this key or digest. If so, nobody can until the block ends."""
    with store.lock(name, "use") as lock:
        yield lock.try_acquire(shared=False)


def _is_free(store: Store, name: str) -> bool:
    with _alone(store, name) as free:
        return free


def _remove_debris(store: Store, path: PurePosixPath) -> bool:
    folder = store.root / path
    if not folder.exists() or (not SCRATCH_NAME.fullmatch(path.name) and (folder / MANIFEST).exists()):
        return False  # Its build has finished since the walk.
    if folder.is_file():
        folder.unlink()
    elif SCRATCH_NAME.fullmatch(path.name):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        empty_entry(folder)
    _remove_empty_folders(store, path)
    return True


def _remove_empty_folders(store: Store, path: PurePosixPath) -> None:
    for folder in (path, *path.parents[:-1]):
        with contextlib.suppress(OSError):
            (store.root / folder).rmdir()


def _tidy(store: Store) -> None:
    """Remove the records, generated inputs, logs and locks of what is gone."""
    digests, generated = set[str](), set[str | None]()
    for stage in subfolders(store.recipes.folder):
        for key, path in _our_files(store.recipes.folder / stage):
            with _alone(store, key) as free:
                record = read_record(path)
                if record and (store.root / record.manifest.path).exists():
                    digests.add(record.manifest.digest)
                    generated.add(record.subject.generated if record.subject else None)
                elif free and (record or path.suffix != ".json"):  # One that is unreadable may be newer.
                    path.unlink(missing_ok=True)
    for key, path in _our_files(store.state / ORIGINS):
        origin = read_origin(store.state, key) if path.suffix == ".json" else None
        if origin and (store.root / origin.place / MANIFEST).exists():
            generated.add(origin.miniature)
        else:
            _remove_if_free(store, key, path)
    digests.update(entry.digest for entry in read_catalogue(store).entries.values())
    for name, path in (*_our_files(store.provenance), *_our_files(store.uses), *_our_files(store.logs)):
        if name not in digests or path.suffix == ".partial":
            _remove_if_free(store, name, path)
    _remove_generated(store, keep=generated)
    for _, path in _our_files(store.state / "locks"):
        Lock(path).remove_if_free()


def _remove_generated(store: Store, keep: set[str | None]) -> None:
    with _alone(store, GENERATED) as free:
        if not free:
            return
        for name in filter(_OURS.search, set(subfolders(store.generated)).difference(keep)):
            shutil.rmtree(store.generated / name, ignore_errors=True)
        for _, path in _our_files(store.generated):
            path.unlink(missing_ok=True)


def _remove_if_free(store: Store, name: str, path: Path) -> None:
    with _alone(store, name) as free:
        if free:
            path.unlink(missing_ok=True)


def _our_files(folder: Path) -> list[tuple[str, Path]]:
    """Return the folder's files that have a key or a digest in their names, each with that."""
    found = ((_OURS.search(path.name), path) for path in folder.glob("*") if path.is_file())
    return [(match[0], path) for match, path in found if match]
