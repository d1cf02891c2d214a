"""Compiles a program's pieces into binaries, and explains the compiler's failures.

Each binary is made by a process of its own, which runs this module. So memory holds one binary's weights at a
time, and a crash of the compiler is an error of the build.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from stages.errors import InputError, StageError
from stages.lib.targets.compile_options import VendorOptions, beside_the_weights
from stages.lib.targets.hexagon import installation
from stages.lib.targets.hexagon.layout import HOST_FOLDER, WITH_HOST_BINARIES, Layout
from stages.lib.targets.shared.process import ending, log_tail, run_guarded
from stages.progress import Progress

_PACKAGES = str(Path(__file__).parents[__package__.count(".") + 1])
_START = f"import sys; sys.path.insert(0, {_PACKAGES!r}); from {__name__} import main; main(*sys.argv[1:])"


def compile_program(out: Path, options: VendorOptions, arguments: Sequence[str], progress: Progress) -> None:
    """Compile all binaries. The arguments are three folders, then any flag and the provider's options."""
    if (installed := installation.compiler_version()) != options.sdk_version:
        raise InputError(
            f"This build asks for {options.sdk_version}, and the machine that compiles it has {installed}. "
            "Install the same versions on every machine."
        )
    pieces, weights, binaries, *settings = arguments
    provider_options = dict(setting.split("=") for setting in settings if setting != WITH_HOST_BINARIES)
    layout = replace(Layout.read(Path(pieces)), provider_options=provider_options)
    Path(binaries).mkdir()
    layout.write(Path(binaries))
    with progress.task(f"Compiling with {installed}", len(layout.binaries)) as advance:
        for number, names in enumerate(layout.binaries):
            log, flags = (
                out / f"compile.{number}.log",
                [WITH_HOST_BINARIES] * (WITH_HOST_BINARIES in settings),
            )
            command = [sys.executable, "-P", "-c", _START, pieces, weights, binaries, str(number), *flags]
            if status := run_guarded(command, log):
                raise StageError(
                    f"Qualcomm's compiler {ending(status)} on {' and '.join(names)}. {log_tail(log)}\n"
                    "If it ran out of memory or a tensor is too large, lower hw.binary_size, ctx_len or "
                    "prefill_seq_len. If it rejects a node, try another precision, or build with hw=cpu."
                )
            advance(1)


def main(pieces: str, weights: str, binaries: str, number: str, *flags: str) -> None:
    """Compile one binary, or exit with the compiler's own words."""
    layout = Layout.read(out := Path(binaries))
    graphs = [Path(pieces, f"{name}.onnx") for name in layout.binaries[int(number)]]
    try:
        _compile(graphs, weights, out, layout.provider_options)
        if WITH_HOST_BINARIES in flags and len(graphs) > 1:
            (out / HOST_FOLDER).mkdir(exist_ok=True)
            for graph in graphs:
                _compile([graph], weights, out / HOST_FOLDER, layout.provider_options)
    except Exception as error:  # ONNX Runtime's errors have no common base.
        print(error, file=sys.stderr, flush=True)
        os._exit(1)  # The provider aborts in its exit handler if a shared binary is unfinished.


def _compile(graphs: Sequence[Path], weights: str, out: Path, options: Mapping[str, str]) -> None:
    """Write one binary into `out`, and for each graph a small ONNX file of the same name that runs it."""
    from stages.lib.targets.hexagon.provider import open_graph, sharing

    for number, graph in enumerate(graphs):
        entries = sharing(number, len(graphs)) | {
            "ep.context_enable": "1",
            "ep.context_file_path": str(out / graph.name),
        }
        # The provider names a graph after its file, and finds it by that name among all in a process.
        with beside_the_weights(graph, Path(weights)) as uniquely_named:
            open_graph(uniquely_named, {**options, "enable_htp_prepare_only": "1"}, entries, logs=True)
        if not (out / graph.name).is_file():
            raise StageError(f"It takes none of the nodes of {graph.name} for this chip.")
