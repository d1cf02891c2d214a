"""Translates the operators that look up or choose elements."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from torch import Tensor

from stages.lib.ir.weight_spec import KERNELS
from stages.lib.tracing.operators.call import OperatorCall, translates
from stages.lib.tracing.trace_graph import MIXES_TOKENS, UntraceableError


@translates("embedding")
def _embedding(c: OperatorCall, table: Tensor, ids: Tensor, *_: Any) -> ir.Value:
    if not c.graph.is_parameter(table):
        return c.op.Gather(c.get(table), c.graph.get(ids))
    return c.op.Embedding(c.graph.get(ids), c.graph.weight(table, "embedding"), domain=KERNELS)


@translates("index_select")
def _index_select(c: OperatorCall, x: Tensor, dim: int, index: Tensor) -> ir.Value:
    return c.op.Gather(c.get(x), c.graph.get(index), axis=c.axis(x, dim))


@translates("index")
def _index(c: OperatorCall, x: Tensor, indices: Sequence[Tensor | None]) -> ir.Value:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1:
        raise UntraceableError("it uses an index of several tensors, which has no ONNX form here")
    return _index_select(c, x, *given[0])


@translates("gather")
def _gather(c: OperatorCall, x: Tensor, dim: int, index: Tensor) -> ir.Value:
    return c.op.GatherElements(c.get(x), c.graph.get(index), axis=c.axis(x, dim))


@translates("scatter")
def _scatter(c: OperatorCall, x: Tensor, dim: int, index: Tensor, source: Any) -> ir.Value:
    updates = c.op.Expand(c.get(source), c.graph.sizes(index.shape))
    return c.op.ScatterElements(c.get(x), c.graph.get(index), updates, axis=c.axis(x, dim))


@translates("max")
def _max(c: OperatorCall, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return c.op.Max(c.get(x), c.get(dim))
    if dim is None:
        raise UntraceableError(MIXES_TOKENS)
    axis, keepdims = c.axis(x, dim), int(keepdim)
    return c.op.ReduceMax(c.get(x), axes=[axis], keepdims=keepdims), c.op.ArgMax(
        c.get(x), axis=axis, keepdims=keepdims
    )


@translates("topk")
def _topk(
    c: OperatorCall, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    return c.op.TopK(c.graph.get(x), [k], axis=c.axis(x, dim), largest=int(largest), outputs=2)
