"""Opens a CPU program for validation. Its quantised products round their activations, unless edited."""

from functools import partial
from typing import Any

import onnx_ir as ir

from stages.lib.ir.builder import GraphBuilder, attributes
from stages.lib.runtime.bundle import Part
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.cpu.kernels.library import choose_kernels
from stages.lib.targets.cpu.native import FP16_CACHE
from stages.lib.targets.cpu.session import open_on_cpu
from stages.lib.targets.inspection import InspectedProgram, Inspection
from stages.lib.targets.shared.inspecting import inspect_graph


def open_inspected(part: Part, options: RunOptions, inspection: Inspection) -> InspectedProgram:
    make_exact = partial(_widen, is_stock=not choose_kernels(options.kernels).library)
    return inspect_graph(part, inspection, partial(open_on_cpu, part, options), make_exact=make_exact)


def _widen(model: ir.Model, *, is_stock: bool) -> bool:
    """Give activations, keys and values the accuracy of float32, and say whether any had less."""
    found = model.metadata_props.pop(FP16_CACHE, None) is not None
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in list(graph):
            if "accuracy_level" in node.attributes:
                found = True
                del node.attributes["accuracy_level"]
                if is_stock and node.op_type == "QMoE" and attributes(node)["expert_weight_bits"] == 8:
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
