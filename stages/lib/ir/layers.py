"""How an exported graph marks its layers, so that one can be named in an error or run alone.

A layer is a call of a function in the domain `LAYERS`. Its first input and output are the hidden state.
"""

import onnx_ir as ir

LAYERS = "pipeline.layers"
_PREFIX = "layer."


def name_call(node: ir.Node, index: int) -> None:
    node.name = f"{_PREFIX}{index}"


def layer_calls(graph: ir.Graph) -> dict[int, ir.Node]:
    return {int(str(node.name).removeprefix(_PREFIX)): node for node in graph if node.domain == LAYERS}
