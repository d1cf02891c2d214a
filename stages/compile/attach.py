"""Adds the adapters to a prepared program, from which the stage `attach` links a program of its own."""

from collections.abc import Mapping
from pathlib import Path

from stages.lib.runtime.bundle import AdapterNames
from stages.lib.targets import find_target
from stages.lib.targets.compile_options import AttachOptions
from stages.progress import Progress


def run(
    out: Path,
    options: AttachOptions,
    progress: Progress,
    *,
    export: Path,
    prepared: Path,
    adapters: Mapping[str, Path],
) -> None:
    """`out` already holds the files of `prepared`."""
    AdapterNames(tuple(sorted(adapters))).write(out)
    if options.is_adapted:
        find_target(options.target).attach(out, adapters, is_compiled=options.is_compiled)
