"""Rewrites a graph so that nothing is copied between host and device, since one copy prevents graph capture.

The provider takes every node that it has a shader for, and leaves the others to the CPU. So operators that it
lacks, or has only for floats, are said in others. Arithmetic on shapes is done in float64, which it lacks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder, attributes
from stages.lib.targets.gpu.origins import COMPARISONS, ELEMENTWISE, Origins, Source

_INTEGERS = {ir.DataType.INT32, ir.DataType.INT64}
_VIEWS = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_DOUBLE = ir.DataType.DOUBLE
_ON_HOST_ANYWAY = {"Shape", "Size", "ReduceProd", "Mod"}
_ONLY_FOR_FLOATS: dict[str, Sequence[int] | None] = {
    **dict.fromkeys(("Abs", "Neg", "Pow", "CumSum", "ArgMax", "ArgMin", "ReduceMax", "ReduceMin"), (0,)),
    **dict.fromkeys(("Identity", "Slice", "Split", "Squeeze", "Transpose"), (0,)),
    **dict.fromkeys(("GatherElements", "GatherND"), (0,)),
    **dict.fromkeys(("Pad", "ScatterND"), (0, 2)),
    "Einsum": None,
}
"""The inputs of each such operator that hold its data. None means all. float32 is exact up to 2**24."""
_NOT_FOR_BOOLEANS: dict[str, Sequence[int] | None] = {"Concat": None, "Equal": None, "Tile": (0,)}


def keep_on_device(model: ir.Model) -> None:
    """Rewrite the model in place. A second call changes only what has been added since the first."""
    for output in list(model.graph.outputs):
        _write_with_shader(model, output)
    for rule, source in _RULES:
        origins = Origins(model)
        for node in origins.nodes(source):
            op, graph = GraphBuilder(f"{node.name}/{rule.__name__.strip('_')}/"), node.graph
            assert graph is not None
            results = rule(op, node, origins)
            graph.insert_before(node, op.nodes)
            if results:
                origins.update(zip(results, (origins[old] for old in node.outputs), strict=True))
                ir.convenience.replace_nodes_and_values(graph, node, [node], [], node.outputs, results)


def _write_with_shader(model: ir.Model, output: Value) -> None:
    """Make a shader write this output. A view would be copied into it, and a replay leaves out copies."""
    node = output.producer()
    if node is None or node.graph is None:
        return
    if (function := model.functions.get(node.op_identifier())) is not None:
        _write_with_shader(model, function.outputs[node.outputs.index(output)])
    elif node.op_type in _VIEWS:
        op = GraphBuilder(f"{node.name}/written/")
        (view,) = _emit_like(op, node, node.op_type, node.inputs)
        written = op.Max(view, view)
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], op.nodes, [output], [written])


def _bring_shapes_over(op: GraphBuilder, node: ir.Node, origins: Origins) -> Sequence[Value]:
    """Make each length that the device computes with by a Range, which is captured where a copy is not."""
    for index, value in enumerate(node.inputs if node.op_type in ELEMENTWISE else ()):
        if value is not None and (origin := origins[value]).source == "shape" and origin.is_single:
            assert origin.dtype is not None
            is_flag = origin.dtype == ir.DataType.BOOL
            number = op.to_int(value) if is_flag else value
            start = op.Reshape(number, np.zeros(0, np.int64))
            one = np.ones((), np.int64 if is_flag else origin.dtype.numpy())
            brought = op.Reshape(op.Range(start, op.Add(start, one), one), op.Shape(number))
            node.replace_input_with(index, op.Greater(brought, 0) if is_flag else brought)
    return ()


def _spell_out(op: GraphBuilder, node: ir.Node, origins: Origins) -> Sequence[Value]:
    spell = _SPELLED_OUT.get(node.op_type)
    return [spell(op, origins[node.outputs[0]].dtype, *node.inputs, **attributes(node))] if spell else ()


def _through_floats(op: GraphBuilder, node: ir.Node, origins: Origins) -> Sequence[Value]:
    dtype = origins[node.inputs[0]].dtype if node.inputs[0] is not None else None
    lacking = _ONLY_FOR_FLOATS | _NOT_FOR_BOOLEANS if dtype == ir.DataType.BOOL else _ONLY_FOR_FLOATS
    if node.op_type not in lacking or dtype not in (*_INTEGERS, ir.DataType.BOOL):
        return ()
    data = lacking[node.op_type] or range(len(node.inputs))
    inputs = [op.to_float(x) if x is not None and n in data else x for n, x in enumerate(node.inputs)]
    results = _emit_like(op, node, node.op_type, inputs)
    if node.op_type in ("ArgMax", "ArgMin", "Equal"):
        return list(results)
    return [op.Cast(result, to=dtype) for result in results]


def _measure_on_device(op: GraphBuilder, node: ir.Node, origins: Origins) -> Sequence[Value]:
    """Read a shape where its tensor lies. The provider has no Size, and Shape only for 32-bit types."""
    x = node.inputs[0]
    if node.op_type not in ("Shape", "Size") or x is None or origins[x].source != "device":
        return ()
    if origins[x].dtype in (ir.DataType.INT64, ir.DataType.BOOL):
        # ONNX Runtime would remove a Cast that only a Shape reads.
        node.replace_input_with(0, x := op.Neg(op.to_float(x)))
    return [op.ReduceProd(op.Shape(x), keepdims=0)] if node.op_type == "Size" else ()


def _hide_from_provider(op: GraphBuilder, node: ir.Node, origins: Origins) -> Sequence[Value]:
    kind, dtype = node.op_type, origins[node.outputs[0]].dtype
    data = range(kind == "Where", len(node.inputs)) if kind in (*ELEMENTWISE, "Concat") else range(1)
    if kind in _ON_HOST_ANYWAY or _DOUBLE in (dtype, origins[node.inputs[data[0]]].dtype):
        return ()
    inputs = [op.Cast(x, to=_DOUBLE) if n in data else x for n, x in enumerate(node.inputs)]
    results = _emit_like(op, node, kind, inputs)
    # Casting a quotient back cuts off its fraction, as a division of integers does.
    return results if kind in (*COMPARISONS, "Cast") else [op.Cast(each, to=dtype) for each in results]


def _mod(op: GraphBuilder, dtype: ir.DataType, x: Value, divisor: Value, *, fmod: int = 0) -> Value:
    def remainder(x: Value) -> Value:
        quotient = op.Div(x, divisor)
        whole = quotient if dtype in _INTEGERS else op.to_float(op.Cast(quotient, to=ir.DataType.INT32))
        return op.Sub(x, op.Mul(whole, divisor))

    return remainder(x) if fmod else remainder(op.Add(remainder(x), divisor))


def _flatten(op: GraphBuilder, dtype: ir.DataType, x: Value, *, axis: int = 1) -> Value:
    return op.Reshape(x, op.Concat(op.ReduceProd(op.Shape(x, end=axis)), [-1], axis=0))


def _sign(op: GraphBuilder, dtype: ir.DataType, x: Value) -> Value:
    zero = np.zeros((), dtype.numpy())
    return op.Sub(op.Cast(op.Greater(x, zero), to=dtype), op.Cast(op.Less(x, zero), to=dtype))


def _or(op: GraphBuilder, dtype: ir.DataType, x: Value, y: Value) -> Value:
    return op.Not(op.And(op.Not(x), op.Not(y)))


def _filled(op: GraphBuilder, dtype: ir.DataType, shape: Value, *, value: Any = None) -> Value:
    return op.Expand(np.zeros((), dtype.numpy()) if value is None else value.numpy().reshape(()), shape)


def _scatter(
    op: GraphBuilder, dtype: ir.DataType, x: Value, at: Value, updates: Value, *, axis: int = 0
) -> Value:
    """Compare each index with each position. The provider's own operator begins with a copy of `x`."""
    outer, inner = (axis, axis + 1) if axis >= 0 else (axis - 1, axis)
    positions = op.Sub(op.CumSum(op.Expand(1.0, op.Shape(x)), axis), 1.0)
    hits = op.to_float(op.Equal(op.Unsqueeze(positions, [outer]), op.Unsqueeze(op.to_float(at), [inner])))
    offered = op.Where(op.Greater(hits, 0.0), op.Unsqueeze(op.to_float(updates), [inner]), np.finfo("f4").min)
    is_hit, taken = (op.ReduceMax(each, [outer], keepdims=0) for each in (hits, offered))
    return op.Where(op.Greater(is_hit, 0.0), op.Cast(taken, to=dtype), x)


_SPELLED_OUT: dict[str, Callable[..., Value]] = {
    "ConstantOfShape": _filled,
    "Flatten": _flatten,
    "Mod": _mod,
    "Or": _or,
    "ScatterElements": _scatter,
    "Sign": _sign,
}
_RULES: Sequence[tuple[Callable[[GraphBuilder, ir.Node, Origins], Sequence[Value]], Source]] = (
    (_spell_out, "device"),
    (_bring_shapes_over, "device"),
    (_through_floats, "device"),
    (_measure_on_device, "shape"),
    (_hide_from_provider, "shape"),
)


def _emit_like(op: GraphBuilder, node: ir.Node, op_type: str, inputs: Sequence[Any]) -> Any:
    """Add a node with the attributes and the number of outputs of another, and return its outputs."""
    settings: dict[str, Any] = dict(node.attributes)
    return op.emit(op_type, *inputs, outputs=len(node.outputs), **settings)
