"""Opens an AI 100 program for validation. A compiled binary cannot be edited, so the host runs its graph."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.bundle import PartFiles
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.ai100.compiler.inputs import host_graph
from stages.lib.targets.ai100.compiler.node_precision import NODE_PRECISION, read_fp32_nodes
from stages.lib.targets.ai100.precision.simulation import Arithmetic, simulate
from stages.lib.targets.inspection import InspectedProgram, Inspection
from stages.lib.targets.shared.host import HostSession
from stages.lib.targets.shared.inspecting import inspect_graph


def open_inspected(part: PartFiles, options: RunOptions, inspection: Inspection) -> InspectedProgram:
    rounded: dict[str, np.ndarray] = {}

    def as_on_the_device(model: ir.Model) -> None:
        rounded.update(simulate(model, Arithmetic.read(part.folder), part.folder.parent))

    def on_host(graph: bytes) -> HostSession:
        session = HostSession(part.folder, options, graph, rounded)
        session.runner += ", not a card: the card's arithmetic is simulated" * inspection.simulate
        return session

    opened = inspect_graph(
        part,
        inspection,
        on_host,
        simulate=as_on_the_device,
        norms=["CustomRMSNorm"],
        graph=host_graph(part.folder),
    )
    if names := read_fp32_nodes(part.folder):
        program = ProgramSpec.read(part.folder).part.name
        note = f"The {program} program keeps {len(names)} nodes in fp32. Its {NODE_PRECISION} names them."
        return replace(opened, notes=(note,))
    return opened
