"""Opens a GPU program for validation, on the adapter, and notes what the provider left to the CPU."""

from dataclasses import replace

import onnx
import onnx_ir as ir

from stages.lib.ir.lowering import serialised
from stages.lib.runtime.bundle import PartFiles
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.gpu.placement import keep_on_device
from stages.lib.targets.gpu.session import GpuSession
from stages.lib.targets.gpu.widening import widen_activations
from stages.lib.targets.inspection import InspectedProgram, Inspection
from stages.lib.targets.shared.inspecting import inspect_graph


def open_inspected(part: PartFiles, options: RunOptions, inspection: Inspection) -> InspectedProgram:
    def open_graph(graph: bytes) -> GpuSession:
        model = ir.from_proto(onnx.load_from_string(graph))
        keep_on_device(model)  # The inspection's own nodes must not prevent capture.
        return GpuSession(part.folder, options, serialised(model))

    opened = inspect_graph(part, inspection, open_graph, make_exact=widen_activations)
    assert isinstance(opened.session, GpuSession)
    return replace(opened, notes=opened.session.notes)
