"""A bundle is the folders that a program generates from, in the cache or in a pack."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from stages.errors import InputError
from stages.lib.ir.program_spec import ProgramSpec
from stages.records import Record
from stages.spelling import hint

BINARY_FOLDER = "qpc"
GENERATION_CONFIG = "generation_config.json"
PROBE_FILE = "probe.json"
DRAFT = "draft"
"""The name of the companion that guesses tokens ahead."""


@dataclass(frozen=True)
class PartFiles:
    """Says where the files of one compiled part lie."""

    folder: Path
    """Holds the `ProgramSpec` and whatever else the target prepared. Its parent holds the weights."""
    binary: Path
    """The folder of what a vendor's compiler wrote. It does not exist if no such compiler ran."""
    is_draft_head: bool = False
    """Whether it is the part's draft head that is to be opened."""

    @classmethod
    def at(cls, folder: Path) -> Self:
        """Return the part whose files all lie in one folder."""
        return cls(folder, folder / BINARY_FOLDER)


@dataclass(frozen=True)
class AdapterNames(Record):
    """Names the adapters that are attached to a program. Their ids count from 1, in this order."""

    FILE = "adapters.json"
    FORMAT = 3

    names: tuple[str, ...]


@dataclass(frozen=True)
class Bundle:
    model: Path
    """Holds model.json, config.json, generation_config.json and tokenizer/."""
    programs: Mapping[str, PartFiles]
    notes: tuple[str, ...] = ()
    """What whoever runs it should know, such as that it failed validation."""
    companions: Mapping[str, "Bundle"] = field(default_factory=dict)
    """The further models that it runs with, such as a draft, by the names that its use gave them."""
    has_same_bits: bool = False
    """Whether validation has shown that guessing tokens ahead changes no logit, where state is in pages."""
    prefixes: tuple[Path, ...] = ()
    """The folders of the prefixes that it ships with. Each holds the state after a conversation's opening."""

    @cached_property
    def specs(self) -> dict[str, ProgramSpec]:
        """Each program's spec, by its part's name."""
        return {name: ProgramSpec.read(files.folder) for name, files in self.programs.items()}

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names of the adapters that a request may choose."""
        folder = next(iter(self.programs.values())).folder
        return AdapterNames.read(folder).names if (folder / AdapterNames.FILE).is_file() else ()

    @property
    def stateful_specs(self) -> list[ProgramSpec]:
        """The specs of the programs that keep state. The first prefills, and the last decodes."""
        found = [spec for spec in self.specs.values() if spec.part.holds_sequences]
        return sorted(found, key=lambda spec: spec.part.decodes)

    @property
    def weight_bytes(self) -> int:
        """About what its weights and those of its companions take."""
        every = (spec for model in (self, *self.companions.values()) for spec in model.specs.values())
        own = (spec for spec in every if not spec.part.is_draft_head)  # A head's count is the model's.
        return round(sum(spec.interface.weights * spec.precision.bytes_per_weight for spec in own))

    @property
    def head_spec(self) -> ProgramSpec | None:
        """The spec of the draft head, where that is a program of its own."""
        return next((spec for spec in self.specs.values() if spec.part.is_draft_head), None)

    @property
    def tower_spec(self) -> ProgramSpec | None:
        return next((spec for spec in self.specs.values() if spec.part.graph.is_tower), None)

    @property
    def main_spec(self) -> ProgramSpec:
        """The spec that stands for the whole in a heading, which is neither a tower nor a draft head."""
        return min(self.specs.values(), key=lambda spec: spec.part.graph.is_tower or spec.part.is_draft_head)


def adapter_id(name: str | None, names: Sequence[str]) -> int:
    """Return the id of one of a program's adapters, or 0 for the base model."""
    if name is None:
        return 0
    if name not in names:
        remedy = hint(str(name), names) if names else "Build it with model.adapters={NAME: SOURCE}."
        raise InputError(f"The program has no adapter {name!r:.100}. {remedy}")
    return 1 + names.index(name)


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
    FORMAT = 3

    model: str
    programs: dict[str, PartPaths]
    companions: dict[str, str] = field(default_factory=dict)
    """The folder of one program of each further model, whose own record names the rest."""

    def bundle(self, folder: Path) -> Bundle:
        def at(path: str) -> Path:
            return Path(os.path.normpath(folder / path))

        programs = {
            part: PartFiles(at(paths.folder), at(paths.binary)) for part, paths in self.programs.items()
        }
        companions = {name: Parts.read(at(path)).bundle(at(path)) for name, path in self.companions.items()}
        return Bundle(at(self.model), programs, companions=companions)
