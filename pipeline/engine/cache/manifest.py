"""A manifest lists an artifact's files. Its digest is the artifact's name, so a path means one thing."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pipeline.engine.keys import FORMAT, HASH_LENGTH, hash_of
from stages.records import Record, RecordError

MANIFEST = "manifest.json"
UNFINISHED = ".manifest.unfinished"
"""The manifest's name while its files are moved in or out, so that a crash leaves a list of them."""
MAX_BYTES = 16 * 2**20
HASH = re.compile(rf"[0-9a-f]{{{HASH_LENGTH}}}")
ENTRY_NAME = re.compile(rf"[^.].*-(?P<digest>{HASH.pattern})")
SHA256 = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class File:
    size: int
    sha256: str
    executable: bool = False

    def __post_init__(self) -> None:
        if self.size < 0 or not SHA256.fullmatch(self.sha256):
            raise RecordError("it has a size or a digest that no file can have")


@dataclass(frozen=True)
class FileList(Record):
    """Holds what the manifests of every format have."""

    FILE = MANIFEST

    files: dict[str, File]
    """Each file's `size`, its `sha256` and whether it is `executable`."""
    logs: tuple[str, ...] = field(compare=False)
    """Further files that the stage wrote, which are neither checked, shared nor counted in the digest."""

    def __post_init__(self) -> None:
        for name in (*self.files, *self.logs):
            first = name.partition("/")[0]
            if not is_inside(name) or first.lower() in (MANIFEST, UNFINISHED) or ENTRY_NAME.fullmatch(first):
                raise RecordError(f"it names {name!r}, which is outside the entry")

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    def differing_files(self, others: Mapping[str, File]) -> list[str]:
        return sorted(name for name in {*self.files, *others} if self.files.get(name) != others.get(name))


@dataclass(frozen=True)
class Manifest(FileList):
    FORMAT = FORMAT

    stage: str
    """The stage that wrote it."""
    part: str | None
    """The part that it was written for."""
    folder: str
    """The artifact's path from the cache's root, before `-<digest>`. It holds the parent's digest."""
    needs: tuple[str, ...] = ()
    """The paths of the other artifacts that this one is of no use without."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for path in (self.folder, *self.needs):
            if not is_inside(path):
                raise RecordError(f"it names {path!r}, which is outside the cache")

    @cached_property
    def digest(self) -> str:
        return hash_of(self)

    @property
    def path(self) -> str:
        return f"{self.folder}-{self.digest}"


def is_inside(name: str) -> bool:
    """Return whether a relative path stays below the folder that it starts from."""
    return not {"", ".", ".."} & set(name.split("/")) and name.isprintable() and "\\" not in name


def read_limited(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise RecordError(f"it is over {MAX_BYTES / 1e6:.1f} MB")
    return data
