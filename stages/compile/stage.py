"""The compile stage: fix an export's shapes, and hand it to the target's compiler."""

from pathlib import Path

from stages.compile.specializations import specializations
from stages.lib.ir.interface import Interface
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.targets import target_module
from stages.lib.targets.compile_options import CompileOptions
from stages.progress import Progress


def run(out: Path, options: CompileOptions, progress: Progress, *, export: Path) -> None:
    compiler = target_module(options.target, "compiler")
    interface = Interface.read(export)
    spec = ProgramSpec(
        target=options.target,
        part=options.part,
        precision=options.precision,
        shapes=options.shapes,
        specializations=specializations(options, interface),
        interface=interface,
        graph=compiler.GRAPH,
        static=target_module(options.target, "options").TARGET.static_shapes,
    )
    spec.write(out)
    compiler.compile_program(out, export, spec, options, progress)
