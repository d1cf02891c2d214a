"""Marks the layers of an exported graph, so that one can be named in an error or run alone.

A layer is a call of a function in the domain `LAYERS`. Its first input and output are the hidden state.
"""

import onnx_ir as ir

LAYERS = "pipeline.layers"
_PREFIX = "layer."


def name_call(node: ir.Node, index: int) -> None:
    """Mark the node as the call of the layer with that index."""
    node.name = f"{_PREFIX}{index}"


def layer_calls(graph: ir.Graph) -> dict[int, ir.Node]:
    """Return the node that calls each layer, by the layer's index."""
    return {int(str(node.name).removeprefix(_PREFIX)): node for node in graph if node.domain == LAYERS}
