"""Lowers RMS norms, and folds in the residual sum that comes before one."""

from typing import Any

import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder, attributes
from stages.lib.ir.patterns import prune, replace
from stages.lib.ir.scope import Scope
from stages.lib.ir.weight_spec import KERNELS
from stages.lib.targets.shared.contrib import CONTRIB


def rms_norm(op: Scope, x: Value, weight: Any, *, epsilon: float) -> Value:
    return op.RMSNormalization(x, weight, axis=-1, epsilon=epsilon)


def add_rms_norm(op: Scope, x: Value, residual: Value, weight: Any, *, epsilon: float) -> tuple[Value, Value]:
    normed, mean, deviation, total = op.SkipSimplifiedLayerNormalization(
        x, residual, weight, domain=CONTRIB, outputs=4, epsilon=epsilon
    )
    mean.name = deviation.name = ""
    return normed, total


def fuse_residuals(graph: ir.Graph) -> None:
    """Replace each sum of hidden states that is then normalised with one AddRmsNorm."""
    for norm in [node for node in graph if node.op_type == "RmsNorm"]:
        total: Any = norm.inputs[0]
        add = total.producer()
        if add is None or add.op_type != "Add" or total.shape is None or len(total.shape) != 3:
            continue
        # The operator does not broadcast. The hidden state comes in with no shape on record.
        if any(term is not graph.inputs[0] and term.shape != total.shape for term in add.inputs):
            continue
        op = GraphBuilder(f"{norm.name}/")
        fused = op.AddRmsNorm(*add.inputs, norm.inputs[1], domain=KERNELS, outputs=2, **attributes(norm))
        graph.insert_before(add, op.nodes)
        replace(norm.outputs[0], fused[0])
        replace(total, fused[1])
    prune(graph)
    graph.sort()
