"""Makes a run fail, and not give a wrong result, where a tensor is larger than the adapter can bind.

The provider binds such a tensor in several segments. Many of its shaders, among them those of Softmax and
Where, read only the first. The lowerings keep their tensors small enough, but a very long chunk or image, or
a program of an earlier release, can still have one.
"""

import onnx_ir as ir

from stages.lib.ir.builder import GraphBuilder
from stages.lib.targets.gpu.origins import Origins

GUARD = "past_one_binding"
"""This is in the name of the node that fails."""
SPANS_SEGMENTS = frozenset(
    {"Add", "Sub", "Mul", "Div", "Cast", "Concat", "Gather", "Slice", "Transpose"}
    | {"Gemm", "MatMul", "MatMulNBits", "Reshape", "Squeeze", "Unsqueeze"}
)
"""The operators that are right past one binding. A test holds each to that."""


def guard_bindings(model: ir.Model, binding_bytes: int) -> None:
    """Check on the host the sizes of the floats that any other operator takes first, or gives."""
    origins = Origins(model)
    watched: dict[ir.Graph, dict[ir.Value, int]] = {}
    for node in origins.nodes("device"):
        for value in () if node.op_type in SPANS_SEGMENTS else (node.inputs[0], node.outputs[0]):
            origin = origins[value]
            if origin.source == "device" and origin.dtype and origin.dtype.is_floating_point():
                assert node.graph is not None and value is not None
                watched.setdefault(node.graph, {})[value] = int(origin.dtype.itemsize)
    for graph, values in watched.items():
        op = GraphBuilder(f"{graph.name}/{GUARD}/")
        # The provider has no float64, so this stays on the host.
        sizes = [op.Cast(op.ReduceProd(op.Shape(value)), to=ir.DataType.DOUBLE) for value in values]
        shares = op.Div(
            op.Concat(*sizes, axis=0), _doubles(op, [binding_bytes // n + 1 for n in values.values()])
        )
        # An index past 0 is out of range.
        op.Gather(_doubles(op, [0]), op.to_int(shares))
        graph.extend(op.nodes)


def _doubles(op: GraphBuilder, numbers: list[int]) -> ir.Value:
    doubles: ir.Value = op.Cast(numbers, to=ir.DataType.DOUBLE)
    return doubles
