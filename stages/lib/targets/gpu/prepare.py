"""Prepares a GPU program by fixing its caches' length, and by keeping all of a token's path on the device."""

from pathlib import Path

import onnx_ir as ir

from stages.lib.ir.lowering import serialised
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.targets.gpu.options import cache_length
from stages.lib.targets.gpu.placement import keep_on_device


def prepare(graph: Path, spec: ProgramSpec) -> None:
    """Rewrite the program's graph. Batch and chunk stay free, so a single row is never padded."""
    model = ir.load(graph)
    if spec.shapes:
        places = cache_length(spec.shapes)
        for port in (*model.graph.inputs, *model.graph.outputs):
            if port.shape is not None:
                port.shape = ir.Shape([places if dim == "ctx_len" else dim for dim in port.shape])
    keep_on_device(model)
    graph.write_bytes(serialised(model))
