"""Rewrites the standard operators that the NPU lacks or gets wrong, whichever lowering wrote them.

Each rewrite computes the same in float32, so validation judges the graph that the compiler gets.
"""

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder, attributes
from stages.lib.ir.patterns import matches, rewrite


def suit_the_npu(model: ir.Model) -> None:
    """Rewrite the nodes of the model's graph and of its functions."""

    def rule(op: GraphBuilder, node: ir.Node) -> Value | None:
        rewritten = _REWRITES.get(node.op_type)
        return rewritten(op, *node.inputs, **attributes(node)) if rewritten else None

    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        rewrite(graph, rule)


def _mod(op: GraphBuilder, x: Value, divisor: Value, fmod: int = 0) -> Value | None:
    """The NPU's own is wrong for large integers. The result takes the sign of the divisor."""
    if fmod:
        return None
    rest = op.Sub(x, op.Mul(op.Div(x, divisor), divisor))
    zero = op.Sub(divisor, divisor)
    is_opposite = op.Less(op.Mul(rest, op.Sign(divisor)), zero)
    return op.Where(is_opposite, op.Add(rest, divisor), rest)


def _einsum(op: GraphBuilder, *operands: Value, equation: str) -> Value | None:
    """Write a sum over some axes of one tensor as a reduction."""
    given, _, kept = equation.partition("->")
    if len(operands) > 1 or kept != "".join(letter for letter in given if letter in kept):
        return None
    summed = [axis for axis, letter in enumerate(given) if letter not in kept]
    return op.ReduceSum(operands[0], summed, keepdims=0)


def _gather_nd(op: GraphBuilder, data: Value, indices: Value, batch_dims: int = 0) -> Value | None:
    """The NPU has no `batch_dims`. Ours always pick along the next axis, so those axes are joined."""
    if not batch_dims:
        return None
    batch, picked = op.Shape(data, end=batch_dims), op.dim(data, batch_dims)
    starts = op.Reshape(op.Mul(op.count(op.ReduceProd(batch)), picked), op.Concat(batch, [1], axis=0))
    joined = op.Reshape(data, op.Concat([-1], op.Shape(data, start=batch_dims + 1), axis=0))
    return op.Gather(joined, op.Add(op.Squeeze(indices, [-1]), starts))


def _gathered_bytes(op: GraphBuilder, packed: Value, *scale: Value) -> Value | None:
    """The NPU gathers bytes only as a quantised tensor, which it reads from a pair of conversions."""
    if (found := next(matches(("Gather", "table", "rows"), packed), None)) is None:
        return None
    rows = op.Gather(op.DequantizeLinear(found["table"], *scale), found["rows"])
    return op.DequantizeLinear(op.QuantizeLinear(rows, *scale), *scale)


_REWRITES: dict[str, Callable[..., Value | None]] = {
    "DequantizeLinear": _gathered_bytes,
    "Einsum": _einsum,
    "GatherND": _gather_nd,
    "Mod": _mod,
}
