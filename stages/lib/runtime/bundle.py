"""A bundle is the folders that a program generates from, in the cache or in a pack."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from stages.records import Record

BINARY_FOLDER = "qpc"
GENERATION_CONFIG = "generation_config.json"
PROBE_FILE = "probe.json"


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
    """Holds model.json, config.json, generation_config.json and tokenizer/."""
    programs: Mapping[str, Part]
    notes: tuple[str, ...] = ()
    """What whoever runs it should know, such as that it failed validation."""


def read_generation_config(model: Path) -> dict[str, Any]:
    """Return the checkpoint's generation settings. Format 1 kept none."""
    path = model / GENERATION_CONFIG
    return json.loads(path.read_bytes()) if path.is_file() else {}


@dataclass(frozen=True)
class PartPaths:
    folder: str
    binary: str


@dataclass(frozen=True)
class Parts(Record):
    """Names all that a program in the cache is run with. Paths start at its folder, and hold digests."""

    FILE = "parts.json"
    FORMAT = 2

    model: str
    programs: dict[str, PartPaths]

    def bundle(self, folder: Path) -> Bundle:
        def at(path: str) -> Path:
            return Path(os.path.normpath(folder / path))

        programs = {part: Part(at(paths.folder), at(paths.binary)) for part, paths in self.programs.items()}
        return Bundle(at(self.model), programs)
