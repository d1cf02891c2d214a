"""The compile stage prepares a program, and calls the vendor's compiler if there is one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stages.compile import prepare, vendor
from stages.lib.targets.compile_options import CompileOptions, VendorOptions
from stages.progress import Progress


@dataclass(frozen=True)
class StageOptions(CompileOptions[Any]):
    vendor: VendorOptions | None = None
    files: Mapping[str, Path] = field(default_factory=dict, compare=False)


def run(out: Path, options: StageOptions, progress: Progress, *, export: Path) -> None:
    prepare.run(out, options, progress, export=export)
    if options.vendor:
        vendor.run(out, options.vendor, progress, export=export, prepared=out, files=options.files)
