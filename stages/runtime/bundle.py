"""The folders that make up something that can generate, in the cache or in a pack."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from stages.errors import InputError
from stages.records import Record


@dataclass(frozen=True)
class Bundle:
    model: Path
    """Holds model.json, config.json and tokenizer/."""
    programs: Mapping[str, Path]
    """Compile's folders, by part."""


@dataclass(frozen=True)
class PackIndex(Record):
    """Where a pack keeps things. Paths are relative to its root."""

    FILE = "pack.json"

    model: str
    programs: dict[str, str]
    sizes: dict[str, int]
    """Of every packed file. Their digests are in SHA256SUMS."""


def read_pack(folder: Path) -> Bundle:
    """Open a pack, and refuse one that was not copied whole."""
    if not (folder / PackIndex.FILE).is_file():
        raise InputError(
            f"{folder} is not a pack: it has no {PackIndex.FILE}. Make one with `pack --out DIR`."
        )
    index = PackIndex.read(folder)
    for name, size in index.sizes.items():
        path = _inside(folder, name)
        if not path.is_file() or path.stat().st_size != size:
            raise InputError(
                f"{path} is missing, or not the {size} bytes that were packed. Copy the pack again."
            )
    programs = {part: _inside(folder, name) for part, name in index.programs.items()}
    return Bundle(_inside(folder, index.model), programs)


def _inside(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(
            f"{folder / PackIndex.FILE} names {name!r}, which is outside the pack. Pack it again."
        )
    return folder.absolute() / name
