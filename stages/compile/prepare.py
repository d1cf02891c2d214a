"""The first step of compiling fixes an export's shapes and writes the program's own files.

It writes the same bytes whether or not a vendor's SDK is installed. It is cheap, unless the target tunes the
program by running it.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from stages.errors import UnsupportedError
from stages.lib.ir.forms import Forms
from stages.lib.ir.interface import GRAPH_FILE, Interface
from stages.lib.ir.lowering import serialised
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.ir.relowering import KERNELS_FILE, lower_again
from stages.lib.ir.weight_spec import HEAD_GRAPH_FILE
from stages.lib.models.facts import VisionFacts, image_grids
from stages.lib.targets import find_target
from stages.lib.targets.compile_options import CompileOptions
from stages.lib.targets.shared.kernels.adapters import with_adapters
from stages.lib.targets.specializations import specializations
from stages.progress import Progress


def run(
    out: Path,
    options: CompileOptions[Any],
    progress: Progress,
    *,
    export: Path,
    model: Path | None = None,
    adapters: Mapping[str, Path] | None = None,
) -> None:
    """`adapters` are given only where they are compiled into the graph."""
    target = find_target(options.target)
    graph, interface, forms = _program_graph(export, options, adapters, progress)
    if graph is not None:
        (out / target.graph).parent.mkdir(exist_ok=True)
        (out / target.graph).write_bytes(graph)
    spec = ProgramSpec(
        target=options.target,
        part=options.part,
        precision=options.precision,
        shapes=options.shapes,
        specializations=specializations(replace(options, forms=forms), interface),
        interface=interface,
        graph=target.graph,
        static_shapes=target.static_shapes,
        known_forms_only=forms is not None and forms.known_only,
        context=(forms or Forms()).context,
        image_sizes=_resized(options.image_sizes, interface.vision) if target.static_shapes else (),
    )
    spec.write(out)
    target.prepare(out, export, spec, options.hardware, progress)
    if model is not None:
        target.tune(out, model, progress)


def _program_graph(
    export: Path, options: CompileOptions[Any], adapters: Mapping[str, Path] | None, progress: Progress
) -> tuple[bytes | None, Interface, Forms | None]:
    """Return the program's graph, its interface, and the forms that it really has.

    The graph is None where the target asks for no forms, and so takes the export's own.
    """
    graph, forms, exported = None, options.forms, export / GRAPH_FILE
    if forms is not None:
        dialect = find_target(options.target).dialect()
        dialect = with_adapters(dialect, adapters) if adapters else dialect
        source = HEAD_GRAPH_FILE if options.part.is_draft_head else KERNELS_FILE
        if lowered := lower_again(export, dialect, forms, source):
            return serialised(lowered[0]), lowered[1], forms
        if adapters:
            raise UnsupportedError(
                f"A stage has edited {exported}, so model.adapters cannot be compiled into it. "
                "Merge one with model.adapter instead."
            )
        progress.note(f"A stage has edited {exported}, so it is compiled as it is.")
        graph = exported.read_bytes()
        forms = replace(forms, known_only=False, context=replace(forms.context, guesses=0))
    if options.part.is_draft_head:  # Only lowering gives its graph.
        raise UnsupportedError(
            f"The draft head cannot be built, since {options.target} compiles {exported} as it is. "
            "Give another speculation.method."
        )
    return graph, Interface.read(export), forms


def _resized(sizes: tuple[tuple[int, int], ...], vision: VisionFacts | None) -> tuple[tuple[int, int], ...]:
    if vision is None or vision.fixed_tokens:
        return ()
    return tuple(
        (down * vision.patch_size, across * vision.patch_size) for down, across in image_grids(sizes, vision)
    )
