"""Runs single graphs through Qualcomm's compiler for Hexagon, and on its emulator."""

import numpy as np

from stages.lib.targets.hexagon.options import CHIPS
from stages.lib.targets.hexagon.provider import open_graph
from stages.lib.targets.shared.host import ort

FP16_TOLERANCE = 0.01
"""How far logits that a device computed in fp16 may be off, as a share of the largest. It is 20 roundings."""
OPTIONS = dict(argument.split("=") for argument in CHIPS["sc8380xp"].arguments)


def emulated(graph):
    return open_graph(graph, OPTIONS, {"session.record_ep_graph_assignment_info": "1"})


def on_both(graph, feeds):
    """Return the emulator's outputs, those of float32, and the operators that were left to the CPU."""
    session = emulated(graph)
    groups = [g for g in session.get_provider_graph_assignment_info() if g.ep_name == "CPUExecutionProvider"]
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = 1
    expected = ort.InferenceSession(graph, settings).run(None, feeds)
    return session.run(None, feeds), expected, {node.op_type for g in groups for node in g.get_nodes()}


def error(actual, expected):
    """Return the largest difference, as a share of the largest expected value."""
    return np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-30)
