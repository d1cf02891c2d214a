"""Carries out an inspection for a target whose graph is ONNX, by opening an edited copy of that graph."""

from collections.abc import Callable, Collection

import onnx_ir as ir

from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.bundle import PartFiles
from stages.lib.runtime.session import Session
from stages.lib.targets.inspection import FORCED, InspectedProgram, Inspection
from stages.lib.targets.shared import instruments, segments


def inspect_graph(
    part: PartFiles,
    inspection: Inspection,
    open_graph: Callable[[bytes], Session],
    *,
    make_exact: Callable[[ir.Model], bool] | None = None,
    simulate: Callable[[ir.Model], None] | None = None,
    norms: Collection[str] = (),
    graph: str | None = None,
) -> InspectedProgram:
    """Open a copy of the program's graph, edited as the inspection asks, over the program's own weights.

    `open_graph` opens the serialised copy, on the host or on the target's own device.
    `make_exact` edits a graph whose activations are not all float32, and says whether it changed anything.
    `simulate` edits a graph, or the segment that is left of it, to round as the device does.
    `norms` are the target's own operators whose input counts towards a layer's largest activation.
    `graph` is the file in the program's folder to start from, if that is not the spec's.
    """
    model = ir.load(part.folder / (graph or ProgramSpec.read(part.folder).graph))
    changed = inspection.exact and make_exact is not None and make_exact(model)
    if inspection.steer_routers:
        instruments.steer_routers(model)
    if inspection.record_peaks:
        instruments.record_peaks(model, norms)
    added = instruments.give_all_logits(model) if inspection.all_logits else ()
    segments.cut(model, inspection.segment)
    if inspection.simulate and simulate is not None:
        simulate(model)
        changed = True
    inputs = (str(value.name) for value in model.graph.inputs)
    return InspectedProgram(
        open_graph(ir.to_proto(model).SerializeToString()),
        forced_ports=tuple(name for name in inputs if name.startswith(FORCED)),
        computes_as_shipped=not changed,
        added_inputs=added,
    )
