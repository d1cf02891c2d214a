"""Defines the operators that the compiler has kernels for. Any other runtime runs their bodies."""

from collections.abc import Callable, Sequence
from functools import partial

import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.targets.ai100.operators import CLOUD, NORMS
from stages.lib.targets.shared.kernels.arithmetic import rms_norm
from stages.lib.targets.shared.kernels.attention import scatter


def _function(
    domain: str, name: str, inputs: str, body: Callable[..., Value], attributes: Sequence[ir.Attr] = ()
) -> ir.Function:
    op, values = GraphBuilder(), [ir.val(each) for each in inputs.split()]
    return ir.Function(domain, name, graph=op.graph(values, [body(op, *values)], name), attributes=attributes)


def _rms_norm(op: GraphBuilder, x: Value, weight: Value) -> Value:
    epsilon = op.Constant(value_float=ir.RefAttr("value_float", "epsilon", ir.AttributeType.FLOAT))
    return rms_norm(op, x, weight, epsilon=epsilon)


def _scatter(op: GraphBuilder, data: Value, positions: Value, updates: Value) -> Value:
    return scatter(op, data, None, positions, updates)


def _gather(op: GraphBuilder, data: Value, positions: Value, length: Value) -> Value:
    shape = op.Concat(op.cut(op.Shape(data), 0, 0, 2), op.Reshape(length, [1]), axis=0)
    return op.GatherND(data, op.Unsqueeze(op.Expand(positions, shape), [3]), batch_dims=2)


def _gather_slots(op: GraphBuilder, data: Value, slots: Value, positions: Value, length: Value) -> Value:
    return _gather(op, op.GatherND(data, slots), positions, length)


_EPSILON = ir.Attr("epsilon", ir.AttributeType.FLOAT, None)
FUNCTIONS = (
    partial(_function, NORMS, "CustomRMSNorm", "hidden_states weight", _rms_norm, [_EPSILON]),
    partial(_function, CLOUD, "CtxScatter", "data position_ids updates", _scatter),
    partial(_function, CLOUD, "CtxGather", "data ctx_indices comp_ctx_len", _gather),
    partial(_function, CLOUD, "CtxScatterCB", "data batch_index position_ids updates", scatter),
    partial(_function, CLOUD, "CtxGatherCB", "data batch_index ctx_indices comp_ctx_len", _gather_slots),
)
