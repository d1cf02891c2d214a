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
from stages.lib.ir.interface import GRAPH_FILE, HEAD_HIDDEN, Interface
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
    target, interface = find_target(options.target), Interface.read(export)
    known_forms_only = False
    if (forms := options.forms) is not None:
        dialect = with_adapters(target.dialect(), adapters) if adapters else target.dialect()
        source = HEAD_GRAPH_FILE if options.part.is_draft_head else KERNELS_FILE
        if (lowered := lower_again(export, dialect, forms, source)) is None:
            if adapters:
                raise UnsupportedError(
                    f"A stage has edited {export / GRAPH_FILE}, so model.adapters cannot be compiled into "
                    "it. Merge one with model.adapter instead."
                )
            progress.note(f"A stage has edited {export / GRAPH_FILE}, so it is compiled as it is.")
            graph = (export / GRAPH_FILE).read_bytes()
            context = replace(forms.context, guesses=0)
            options = replace(options, forms=replace(forms, context=context))
        else:
            graph, interface = serialised(lowered[0]), lowered[1]
            known_forms_only = forms.known_only
        (out / target.graph).parent.mkdir(exist_ok=True)
        (out / target.graph).write_bytes(graph)
    if options.part.is_draft_head and HEAD_HIDDEN not in interface.names:
        raise UnsupportedError(
            f"The draft head cannot be built, since {options.target} compiles {export / GRAPH_FILE} as it "
            "is. Give another speculation.method."
        )
    spec = ProgramSpec(
        target=options.target,
        part=options.part,
        precision=options.precision,
        shapes=options.shapes,
        specializations=specializations(options, interface),
        interface=interface,
        graph=target.graph,
        static_shapes=target.static_shapes,
        known_forms_only=known_forms_only,
        context=(options.forms or Forms()).context,
        image_sizes=_resized(options.image_sizes, interface.vision) if target.static_shapes else (),
    )
    spec.write(out)
    target.prepare(out, export, spec, options.hardware, progress)
    if model is not None:
        target.tune(out, model, progress)


def _resized(sizes: tuple[tuple[int, int], ...], vision: VisionFacts | None) -> tuple[tuple[int, int], ...]:
    if vision is None or vision.fixed_tokens:
        return ()
    return tuple(
        (down * vision.patch_size, across * vision.patch_size) for down, across in image_grids(sizes, vision)
    )
