"""The second step of compiling calls the vendor's compiler, which may take hours."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

from stages.lib.targets import find_target
from stages.lib.targets.compile_options import VendorOptions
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
    with _beside_the_weights(prepared / target.graph, export) as graph:
        arguments = options.arguments(files, out=out, export=export, prepared=prepared, graph=graph)
        target.compile(out, options, arguments, progress)


@contextmanager
def _beside_the_weights(graph: Path, export: Path) -> Iterator[Path]:
    """Lend a copy of the graph in the export's folder. ONNX takes no weights from above, or through links."""
    with NamedTemporaryFile(prefix=".compiling-", suffix=".partial.onnx", dir=export) as copy:
        copy.write(graph.read_bytes())
        copy.flush()
        yield Path(copy.name)
