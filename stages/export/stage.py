"""The export stage: lower the kernel graph for a target, and stream the weights into a file beside it."""

import math
from pathlib import Path

import onnx_ir as ir

from stages.export.lowering import lower
from stages.export.options import ExportOptions
from stages.export.ports import describe
from stages.lib.ir.interface import GRAPH_FILE, WEIGHTS_FILE, Interface
from stages.lib.ir.weight_spec import KERNEL_GRAPH_FILE
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.checkpoints.parameters import Parameters
from stages.lib.targets import find_target
from stages.progress import Progress


def run(
    out: Path, options: ExportOptions, progress: Progress, *, graph: Path, model: Path, checkpoint: Checkpoint
) -> dict[str, str]:
    parameters = Parameters(model, checkpoint, progress)
    dialect = find_target(options.target).dialect()
    lowered, data = lower(ir.load(graph / KERNEL_GRAPH_FILE), dialect, options)
    (out / GRAPH_FILE).write_bytes(ir.to_proto(lowered).SerializeToString(deterministic=True))
    Interface(
        inputs=tuple(map(describe, lowered.graph.inputs)),
        outputs=tuple(map(describe, lowered.graph.outputs)),
        vision=options.vision,
        weights=sum(math.prod(weight.shape) for weight in data.weights),
        matmul_weights=sum(math.prod(weight.shape) for weight in data.weights if weight.transposed),
    ).write(out)
    return {WEIGHTS_FILE: data.write(out / WEIGHTS_FILE, parameters, progress)}
