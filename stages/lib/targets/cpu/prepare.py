"""Prepares a CPU program by fixing the context's length. Batch and chunk stay free, so none is padded.

ONNX Runtime optimises the graph when it loads it. Its saved form would hold a second copy of the weights,
and suit only the processor that made it.
"""

from pathlib import Path

import onnx

from stages.lib.ir.interface import GRAPH_FILE
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.targets.cpu.native import CLEAR_PADDING, FP16_CACHE

_FIXED = ("ctx_len", "grid_width", "num_feature_layers")


def prepare(out: Path, export: Path, spec: ProgramSpec, *, fp16_cache: bool) -> None:
    """Write a copy of the export's graph with its context's length fixed."""
    model = onnx.load(export / GRAPH_FILE, load_external_data=False)
    for port in (*model.graph.input, *model.graph.output):
        for dim in port.type.tensor_type.shape.dim:
            if dim.dim_param in _FIXED:
                dim.dim_value = spec.specializations[0][dim.dim_param]
    if spec.shapes and spec.shapes.slots == 1:
        _assume_no_padding(model)
    if fp16_cache:
        model.metadata_props.add(key=FP16_CACHE, value="true")
    (out / spec.graph).parent.mkdir()
    (out / spec.graph).write_bytes(model.SerializeToString(deterministic=True))


def _assume_no_padding(model: onnx.ModelProto) -> None:
    """Stop clearing padding. A row is padded only beside a longer one, so a single slot never is."""
    for function in model.functions:
        for node in function.node:
            if node.name == CLEAR_PADDING:
                node.CopyFrom(onnx.helper.make_node("Identity", [node.input[1]], node.output, node.name))
