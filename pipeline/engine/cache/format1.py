"""Reads what caches of format 1 hold. Their entries are named by key, and nothing new is written that way."""

from dataclasses import dataclass, field
from pathlib import Path

from pipeline.engine.cache.manifest import FileList, Manifest, is_inside, read_limited
from pipeline.engine.keys import Recipe, hash_of
from stages.records import NewerFormatError, Record, RecordError

ORIGINS = "origins"
"""The folder under `_state` that holds an `Origin` for each key."""


@dataclass(frozen=True)
class KeyedManifest(FileList):
    key: str
    recipe: Recipe

    def __post_init__(self) -> None:
        super().__post_init__()
        if hash_of(self.recipe, format=1) != self.key or "stage" not in self.recipe:
            raise RecordError("it does not match its key")


@dataclass(frozen=True)
class Origin(Record):
    """Says what the latest build used an entry with. Paths are relative to the cache's root."""

    place: str
    label: str
    """The model, as the user named it."""
    model: str | None = None
    """For a program, the entry that has its tokenizer."""
    programs: dict[str, str] = field(default_factory=dict)
    """For a program, itself and those that it runs with, by part."""
    miniature: str | None = None
    """The generated input that the entry was read from."""

    def __post_init__(self) -> None:
        if not all(map(is_inside, [self.place, *self.needs])):
            raise RecordError("it names a path outside the cache")

    @property
    def needs(self) -> list[str]:
        return [path for path in (self.model, *self.programs.values()) if path]


def read_manifest(path: Path) -> Manifest | KeyedManifest:
    """Read a manifest of either format, or raise `RecordError`."""
    data = read_limited(path)
    try:
        return KeyedManifest.parse(data)
    except NewerFormatError:
        return Manifest.parse(data)


def belongs_at(manifest: Manifest | KeyedManifest, path: str) -> bool:
    return path == manifest.path if isinstance(manifest, Manifest) else path.endswith(manifest.key)


def read_origin(state: Path, key: str) -> Origin | None:
    try:
        return Origin.parse(read_limited(state / ORIGINS / f"{key}.json"))
    except (OSError, RecordError):
        return None
