"""An artifact's account of itself: the recipe that it was made by, and each of its files."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from pipeline.graph.keys import FORMAT, KEY_LENGTH, Recipe, key_of

MANIFEST = "manifest.json"
UNFINISHED = ".manifest.unfinished"
"""The manifest's name while its files are moved in or out, so that a crash leaves a list of them."""
MAX_BYTES = 16 * 2**20
ENTRY_NAME = re.compile(rf"[^.].*-(?P<key>[0-9a-f]{{{KEY_LENGTH}}})")
SHA256 = re.compile(r"[0-9a-f]{64}")


class ManifestError(Exception):
    """The message completes the sentence "The entry is damaged: ..."."""


class NewerFormatError(ManifestError):
    pass


@dataclass(frozen=True)
class File:
    size: int
    sha256: str
    executable: bool = False


@dataclass(frozen=True)
class Manifest:
    key: str
    recipe: Recipe
    files: dict[str, File]
    logs: tuple[str, ...] = ()
    """Written by the stage too, but neither checked nor shared."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    def differing_files(self, others: Mapping[str, File]) -> list[str]:
        return sorted(name for name in {*self.files, *others} if self.files.get(name) != others.get(name))

    def to_bytes(self) -> bytes:
        return (json.dumps({"format": FORMAT, **asdict(self)}, indent=1, sort_keys=True) + "\n").encode()

    @classmethod
    def read(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls.parse(file.read(MAX_BYTES + 1))

    @classmethod
    def parse(cls, data: bytes) -> Self:
        if len(data) > MAX_BYTES:
            raise ManifestError(f"its manifest is over {MAX_BYTES // 2**20} MiB")
        try:
            fields = json.loads(data)
            if fields["format"] > FORMAT:
                raise NewerFormatError(f"it has format {fields['format']}, and this version knows {FORMAT}")
            files = {_inside(name): _file(file) for name, file in fields["files"].items()}
            manifest = cls(fields["key"], fields["recipe"], files, tuple(map(_inside, fields["logs"])))
            if key_of(manifest.recipe) != manifest.key or "stage" not in manifest.recipe:
                raise ManifestError("its manifest does not match its key")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ManifestError("its manifest cannot be read") from error
        return manifest


def _file(fields: dict[str, Any]) -> File:
    file = File(**fields)
    if type(file.size) is not int or file.size < 0 or not SHA256.fullmatch(file.sha256):
        raise ValueError(file)
    return file


def _inside(name: str) -> str:
    """Refuse a path that leaves the entry, or that reaches into another that is nested in it."""
    parts = name.split("/")
    if (
        {"", ".", ".."} & set(parts)
        or not name.isprintable()
        or "\\" in name
        or parts[0].lower() in (MANIFEST, UNFINISHED)
        or ENTRY_NAME.fullmatch(parts[0])
    ):
        raise ManifestError(f"its manifest names {name!r}, which is outside the entry")
    return name
