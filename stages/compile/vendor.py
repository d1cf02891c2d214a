"""The second step of compiling calls the vendor's compiler, which may take hours."""

from collections.abc import Mapping
from pathlib import Path

from stages.lib.targets import find_target
from stages.lib.targets.compile_options import VendorOptions, beside_the_weights
from stages.progress import Progress


def run(
    out: Path,
    options: VendorOptions,
    progress: Progress,
    *,
    export: Path,
    prepared: Path,
    files: Mapping[str, Path],
) -> None:
    """Write `out/qpc/` and the compiler's log. `files` are the user's own, as `VendorCall` names them."""
    target = find_target(options.target)
    with beside_the_weights(prepared / target.graph, export) as graph:
        arguments = options.arguments(files, out=out, export=export, prepared=prepared, graph=graph)
        target.compile(out, options, arguments, progress)
