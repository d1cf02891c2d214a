"""The last step of compiling makes a program, by naming all that a compiled part is run with."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stages.lib.runtime.bundle import BINARY_FOLDER, PartPaths, Parts
from stages.lib.targets.compile_options import CompileOptions
from stages.progress import Progress


def run(
    out: Path,
    options: CompileOptions[Any],
    progress: Progress,
    *,
    model: Path,
    export: Path,
    prepared: Mapping[str, Path],
    binaries: Mapping[str, Path],
    companions: Mapping[str, Path] | None = None,
) -> None:
    """`out` already holds what the two earlier steps wrote for this part.

    `companions` has a program of each further model. Their paths hold their digests, so this one's does too.
    """

    def from_here(path: Path) -> str:
        return Path(os.path.relpath(path, out)).as_posix()

    parts = {
        part: PartPaths(from_here(folder), from_here(binaries.get(part, folder) / BINARY_FOLDER))
        for part, folder in prepared.items()
    }
    parts[options.part.name] = PartPaths(".", BINARY_FOLDER)
    others = {name: from_here(folder) for name, folder in (companions or {}).items()}
    Parts(from_here(model), parts, others).write(out)
