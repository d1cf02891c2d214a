"""Opens a CPU program for validation."""

from typing import Any

import onnx_ir as ir

from stages.lib.ir.builder import GraphBuilder, attributes
from stages.lib.runtime.bundle import PartFiles
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.cpu.caches import widen_caches
from stages.lib.targets.cpu.library import LAYERED_GRAPH, LAYERED_HEAD, kernels_for
from stages.lib.targets.cpu.own.operators import flattened
from stages.lib.targets.cpu.session import CpuSession
from stages.lib.targets.inspection import InspectedProgram, Inspection
from stages.lib.targets.shared.inspecting import inspect_graph

_EXACT_TERMS = 3
"""An activation that is the sum of so many int8 terms has the accuracy of float32."""


def open_inspected(part: PartFiles, options: RunOptions, inspection: Inspection) -> InspectedProgram:
    """Inspect the graph of the dialect that runs here."""
    is_ours = kernels_for(part, options.kernels).library is not None
    layered = LAYERED_HEAD if part.is_draft_head else LAYERED_GRAPH
    return inspect_graph(
        part,
        inspection,
        lambda graph: CpuSession(part, options, flattened(graph) if is_ours else graph),
        make_exact=_widen,
        graph=layered if is_ours else None,
    )


def _widen(model: ir.Model) -> bool:
    """Give activations, keys and values the accuracy of float32, and say whether any had less."""
    found = widen_caches(model)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in list(graph):
            if "terms" in node.attributes:
                found = True
                node.attributes.add(ir.AttrInt64("terms", _EXACT_TERMS))
            elif node.attributes.pop("accuracy_level", None):
                found = True
                if node.op_type == "QMoE" and attributes(node)["expert_weight_bits"] == 8:
                    _dequantise_experts(graph, node)
    return found


def _dequantise_experts(graph: ir.Graph, node: ir.Node) -> None:
    """Replace a QMoE with a MoE, because QMoE offers no float32 activations for 8-bit weights."""
    op, settings = GraphBuilder(f"{node.name}/"), attributes(node)
    size = settings.pop("block_size")
    del settings["expert_weight_bits"]
    inputs: list[Any] = [*node.inputs, *[None] * 13]
    x, logits, *stored = inputs[:8]
    matrices = []
    for quantised, scales, bias, zero_points in ((*stored[:3], inputs[11]), (*stored[3:], inputs[12])):
        zero = 128.0 if zero_points is None else op.Unsqueeze(op.to_float(zero_points), [3])
        steps = op.Sub(op.Reshape(op.to_float(quantised), [0, 0, -1, size]), zero)
        matrices += [op.Reshape(op.Mul(steps, op.Unsqueeze(scales, [3])), [0, 0, -1]), bias]
    result = op.MoE(x, logits, *matrices, domain=node.domain, **settings)
    graph.insert_before(node, op.nodes)
    node.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)
    graph.remove(node, safe=True)
