"""The folders that make up something that can generate, in the cache or in a pack."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

BINARY_FOLDER = "qpc"


@dataclass(frozen=True)
class Part:
    """The files of one compiled graph: the language half, prefill, decode or the vision tower."""

    folder: Path
    """Holds the `ProgramSpec` and whatever else the target prepared. Its parent holds the weights."""
    binary: Path
    """The folder of what a vendor's compiler wrote. It does not exist if no such compiler ran."""

    @classmethod
    def at(cls, folder: Path) -> Self:
        """Return the part whose files all lie in one folder."""
        return cls(folder, folder / BINARY_FOLDER)


@dataclass(frozen=True)
class Bundle:
    model: Path
    """Holds model.json, config.json and tokenizer/."""
    programs: Mapping[str, Part]
    notes: tuple[str, ...] = ()
    """What whoever runs it should know, such as that it failed validation."""
