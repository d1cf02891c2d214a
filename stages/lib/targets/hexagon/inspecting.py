"""Opens a Hexagon program for validation. A binary cannot be edited, so the host runs its graph."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.bundle import PartFiles
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.hexagon.dialect import NORM
from stages.lib.targets.inspection import InspectedProgram, Inspection
from stages.lib.targets.shared.host import HostSession
from stages.lib.targets.shared.inspecting import inspect_graph

ON_THE_NPU = "EPContext"
"""In a compiled piece, a node of this type stands for a graph in the binary. The CPU runs any other."""


def open_inspected(part: PartFiles, options: RunOptions, inspection: Inspection) -> InspectedProgram:
    opened = inspect_graph(part, inspection, partial(HostSession, part.folder, options), norms=[NORM])
    name = ProgramSpec.read(part.folder).part.name
    notes = [note for piece in sorted(part.binary.glob("*.onnx")) if (note := _left_to_the_cpu(name, piece))]
    return replace(opened, computes_as_shipped=False, notes=tuple(notes))


def _left_to_the_cpu(program: str, piece: Path) -> str | None:
    counts = Counter(node.op_type for node in ir.load(piece).graph)
    on_the_npu = counts.pop(ON_THE_NPU, 0)
    if not counts:
        return None
    listed = ", ".join(f"{count} {operator}" for operator, count in sorted(counts.items()))
    return (
        f"In the {program} program's {piece.name}, the compiler left {listed} to the CPU. "
        f"A run of it calls the NPU {on_the_npu} times."
    )
