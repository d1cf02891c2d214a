"""The compile stage: fix an export's shapes, and hand it to the target's compiler."""

from pathlib import Path

from stages.compile.options import CompileOptions
from stages.compile.spec import ProgramSpec
from stages.compile.specializations import specializations
from stages.interface import Interface
from stages.progress import Progress
from stages.targets import target_module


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
    )
    spec.write(out)
    compiler.compile_program(out, export, spec, options, progress)
