"""The catalogue is a walk over the whole cache, for the commands that look at all of it."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pipeline.engine.cache.format1 import KeyedManifest, belongs_at, read_manifest, read_origin
from pipeline.engine.cache.manifest import ENTRY_NAME, MANIFEST, UNFINISHED, File, FileList, Manifest
from pipeline.engine.cache.recipes import RecipeRecord
from pipeline.engine.cache.store import RECORDS, STATE, Store
from pipeline.engine.cache.writing import SCRATCH_NAME
from pipeline.engine.keys import Recipe
from stages.errors import InputError
from stages.records import NewerFormatError, RecordError

LENT = ".*.partial.*"
"""A stage that must put a file beside those of an input names it so. It is debris if the stage is killed."""


@dataclass(frozen=True)
class Entry:
    """A folder of the cache that holds an artifact, or once did."""

    path: PurePosixPath
    digest: str
    """The hash in its name, which in format 1 is its key."""
    last_use: float
    manifest: FileList | None = None
    """None if it cannot be read, and then `problem` says why."""
    problem: str = ""
    is_newer: bool = False
    """Whether a later release wrote it."""
    keys: tuple[str, ...] = ()
    """The keys of the recipes that gave it, the latest first."""
    recipe: Recipe = field(default_factory=dict)
    """The latest of those recipes."""
    subject: str | None = None
    needs: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return self.manifest.size if self.manifest else 0


@dataclass(frozen=True)
class Catalogue:
    entries: dict[PurePosixPath, Entry] = field(default_factory=dict)
    """Parents come before their children."""
    debris: list[tuple[str, PurePosixPath]] = field(default_factory=list)
    """What interrupted work left, each with the name of the lock that guards it."""

    def find(self, name: str) -> Entry:
        """Return the entry with this folder name or path, or with a key or digest that starts so."""
        path = Path(name)
        last = next((part for part in reversed(path.parts) if ENTRY_NAME.fullmatch(part)), path.name)
        found = [
            entry
            for entry in self.entries.values()
            if last == entry.path.name
            or any(last and each.startswith(last) for each in (entry.digest, *entry.keys))
        ]
        if len(found) != 1:
            count = f"{len(found)} entries match" if found else "No entry matches"
            raise InputError(f"{count} {name!r}. Give a key or a folder name from `cache ls`.")
        return found[0]

    def own_size(self, entry: Entry) -> int:
        """Return the entry's size without the files that it shares with those that it extends."""
        if not isinstance(entry.manifest, Manifest) or not entry.needs:
            return entry.size
        needed = (self.entries.get(PurePosixPath(path)) for path in entry.needs)
        theirs: set[tuple[str, File]] = set()
        theirs.update(*(other.manifest.files.items() for other in needed if other and other.manifest))
        return sum(file.size for name, file in entry.manifest.files.items() if (name, file) not in theirs)


def read_catalogue(store: Store) -> Catalogue:
    records = defaultdict(list)
    for record in store.recipes.latest():
        records[record.manifest.digest].append(record)
    catalogue = Catalogue()
    for section in sections(store):
        _walk(store, PurePosixPath(section), records, catalogue)
    return catalogue


def sections(store: Store) -> list[str]:
    """Return the root's folders that hold entries."""
    return [name for name in subfolders(store.root) if name not in (STATE, RECORDS)]


def subfolders(folder: Path) -> Iterator[str]:
    try:
        with os.scandir(folder) as items:
            yield from sorted(item.name for item in items if item.is_dir(follow_symlinks=False))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return


def _walk(
    store: Store, parent: PurePosixPath, records: Mapping[str, list[RecipeRecord]], catalogue: Catalogue
) -> None:
    for name in subfolders(store.root / parent):
        path = parent / name
        if scratch := SCRATCH_NAME.fullmatch(name):
            catalogue.debris.append((scratch["key"], path))
        elif named := ENTRY_NAME.fullmatch(name):
            digest = named["digest"]
            if entry := _read_entry(store, path, digest, records.get(digest, [])):
                catalogue.entries[path] = entry
                catalogue.debris.extend((digest, path / lent.name) for lent in (store.root / path).glob(LENT))
            elif _is_abandoned(store.root / path):
                catalogue.debris.append((digest, path))
            _walk(store, path, records, catalogue)


def _read_entry(
    store: Store, path: PurePosixPath, digest: str, records: Sequence[RecipeRecord]
) -> Entry | None:
    file = store.root / path / MANIFEST
    try:
        used = store.last_use(digest) or file.stat().st_mtime
        manifest = read_manifest(file)
    except OSError:
        return None
    except NewerFormatError as error:
        return Entry(path, digest, used, problem=str(error), is_newer=True)
    except RecordError as error:
        return Entry(path, digest, used, problem=f"its manifest cannot be read ({error})")
    if not belongs_at(manifest, str(path)):
        return Entry(path, digest, used, problem="its manifest belongs to another entry")
    if isinstance(manifest, KeyedManifest):
        origin = read_origin(store.state, digest)
        keys, recipe = [digest], manifest.recipe
        subject, needs = (origin.label, tuple(origin.needs)) if origin else (None, ())
    else:
        keys, needs = [record.key for record in records], manifest.needs
        recipe = records[0].recipe if records else {"stage": manifest.stage, "part": manifest.part}
        subject = records[0].subject.label if records and records[0].subject else None
    return Entry(path, digest, used, manifest, keys=tuple(keys), recipe=recipe, subject=subject, needs=needs)


def _is_abandoned(folder: Path) -> bool:
    try:
        return (folder / UNFINISHED).exists() or not any(folder.iterdir())
    except OSError:
        return False
