"""A record leads from a recipe's key to the artifact that the recipe gave, as Bazel's action cache does."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pipeline.engine.atomic import replace_file
from pipeline.engine.cache.manifest import Manifest, read_limited
from pipeline.engine.keys import FORMAT, Recipe, hash_of
from stages.records import Record, RecordError


@dataclass(frozen=True)
class Subject:
    """Says what a build is of. It is in no key, and since it may be a path it never goes to a remote."""

    name: str
    """It stays the same from one revision to the next."""
    label: str
    generated: str | None = None
    """The name of its folder among the store's generated inputs, which gc keeps while its artifacts last."""


@dataclass(frozen=True)
class RecipeRecord(Record):
    FORMAT = FORMAT

    key: str
    recipe: Recipe
    manifest: Manifest
    subject: Subject | None = None

    def __post_init__(self) -> None:
        own = self.manifest
        agreed = {"stage": own.stage, "part": own.part, "folder": own.folder, "needs": list(own.needs)}
        if hash_of(self.recipe) != self.key or any(self.recipe.get(at) != agreed[at] for at in agreed):
            raise RecordError("it does not match its key")


class Recipes:
    """The records of one cache, as `<stage>/<key>.json`. One that cannot be read counts as absent."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, stage: str, key: str) -> RecipeRecord | None:
        return read_record(self.folder / stage / f"{key}.json")

    def write(self, record: RecipeRecord) -> None:
        replace_file(self.folder / record.manifest.stage / f"{record.key}.json", record.encode())

    def latest(self, stage: str | None = None, limit: int | None = None) -> Iterator[RecipeRecord]:
        """Yield the records of one stage or of all, the newest first."""
        paths = (self.folder / stage).glob("*.json") if stage else self.folder.glob("*/*.json")
        return filter(None, map(read_record, sorted(paths, key=_written, reverse=True)[:limit]))


def read_record(path: Path) -> RecipeRecord | None:
    try:
        record = RecipeRecord.parse(read_limited(path))
    except (OSError, RecordError):
        return None
    return record if record.key == path.stem else None


def _written(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0
