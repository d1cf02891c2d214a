"""Defines the functions that the compiler knows by name.

It has a kernel of its own for the norm. It inlines the `Ctx` functions and recognises their bodies, so each
keeps the form that is known to compile: one ScatterND or GatherND, on the state as it is, with indices that
are joined from one coordinate for each leading axis.
"""

from collections.abc import Callable, Sequence
from functools import partial

import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.targets.ai100.graph.operators import CLOUD, NORMS
from stages.lib.targets.shared.kernels.arithmetic import rms_norm


def _function(
    domain: str, name: str, inputs: str, body: Callable[..., Value], attributes: Sequence[ir.Attr] = ()
) -> ir.Function:
    op, values = GraphBuilder(f"{name}/"), [ir.val(each) for each in inputs.split()]
    return ir.Function(domain, name, graph=op.graph(values, [body(op, *values)], name), attributes=attributes)


def _rms_norm(op: GraphBuilder, x: Value, weight: Value) -> Value:
    epsilon = op.Constant(value_float=ir.RefAttr("value_float", "epsilon", ir.AttributeType.FLOAT))
    return rms_norm(op, x, weight, epsilon=epsilon)


def _joined(op: GraphBuilder, lengths: Sequence[Value], coordinates: Sequence[Value]) -> Value:
    """Return indices [*lengths, coordinates], to which each coordinate is broadcast."""
    shape = op.Concat(*lengths, [1], axis=0)
    return op.Concat(*(op.Expand(each, shape) for each in coordinates), axis=len(lengths))


def _scatter(op: GraphBuilder, data: Value, positions: Value, updates: Value) -> Value:
    batch, heads = op.dim(data, 0), op.dim(data, 1)
    coordinates = [
        op.Unsqueeze(op.count(batch), [1, 2, 3]),
        op.Unsqueeze(op.count(heads), [0, 2, 3]),
        op.Unsqueeze(positions, [1, 3]),
    ]
    return op.ScatterND(data, _joined(op, [batch, heads, op.dim(positions, 1)], coordinates), updates)


def _gather(op: GraphBuilder, data: Value, positions: Value, length: Value) -> Value:
    shape = op.Concat(op.cut(op.Shape(data), 0, 0, 2), op.Reshape(length, [1]), axis=0)
    return _gather_block(op, data, op.Expand(positions, shape))


def _gather_block(op: GraphBuilder, data: Value, positions: Value) -> Value:
    """Read `positions`, which are [batch, heads, length] here."""
    return op.GatherND(data, op.Unsqueeze(positions, [-1]), batch_dims=2)


def _slot_indices(op: GraphBuilder, data: Value, slots: Value, length: Value, positions: Value) -> Value:
    heads = op.dim(data, 1)
    coordinates = [op.Unsqueeze(slots, [2, 3]), op.Unsqueeze(op.count(heads), [0, 2, 3]), positions]
    return _joined(op, [op.dim(slots, 0), heads, length], coordinates)


def _scatter_slots(op: GraphBuilder, data: Value, slots: Value, positions: Value, updates: Value) -> Value:
    indices = _slot_indices(op, data, slots, op.dim(positions, 1), op.Unsqueeze(positions, [1, 3]))
    return op.ScatterND(data, indices, updates)


def _gather_slots(op: GraphBuilder, data: Value, slots: Value, positions: Value, *_unused: Value) -> Value:
    return op.GatherND(
        data, _slot_indices(op, data, slots, op.dim(positions, 2), op.Unsqueeze(positions, [3]))
    )


def _scatter_3d(op: GraphBuilder, data: Value, positions: Value, updates: Value) -> Value:
    """Write at `positions`, which are int32 here. ONNX Runtime needs the joined indices as int64."""
    batch = op.dim(data, 0)
    rows = op.Cast(op.Unsqueeze(op.count(batch), [1, 2]), to=ir.DataType.INT32)
    indices = _joined(op, [batch, op.dim(positions, 1)], [rows, op.Unsqueeze(positions, [2])])
    return op.ScatterND(data, op.to_int(indices), updates)


def _slot_indices_3d(op: GraphBuilder, slots: Value, length: Value, positions: Value) -> Value:
    return _joined(op, [op.dim(slots, 0), length], [op.Unsqueeze(each, [2]) for each in (slots, positions)])


def _scatter_slots_3d(op: GraphBuilder, data: Value, slots: Value, positions: Value, updates: Value) -> Value:
    return op.ScatterND(data, _slot_indices_3d(op, slots, op.dim(positions, 1), positions), updates)


def _gather_slots_3d(op: GraphBuilder, data: Value, slots: Value, positions: Value) -> Value:
    return op.GatherND(data, _slot_indices_3d(op, slots, op.dim(data, 1), positions))


_EPSILON = ir.Attr("epsilon", ir.AttributeType.FLOAT, None)
_STATE_FUNCTIONS: dict[str, tuple[str, Callable[..., Value]]] = {
    "CtxScatter": ("data position_ids updates", _scatter),
    "CtxGather": ("data ctx_indices comp_ctx_len", _gather),
    "CtxGatherBlockedKV": ("data ctx_indices", _gather_block),
    "CtxScatterCB": ("data batch_index position_ids updates", _scatter_slots),
    "CtxGatherCB": ("data batch_index ctx_indices comp_ctx_len", _gather_slots),
    "CtxGatherBlockedKVCB": ("data batch_index ctx_indices", _gather_slots),
    "CtxScatter3DInt": ("data position_ids updates", _scatter_3d),
    "CtxScatterCB3D": ("data batch_index position_ids updates", _scatter_slots_3d),
    "CtxGatherCB3D": ("data batch_index ctx_indices", _gather_slots_3d),
}
FUNCTIONS = (
    partial(_function, NORMS, "CustomRMSNorm", "hidden_states weight", _rms_norm, [_EPSILON]),
    *(partial(_function, CLOUD, name, *definition) for name, definition in _STATE_FUNCTIONS.items()),
)
