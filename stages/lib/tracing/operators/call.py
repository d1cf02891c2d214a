"""Defines what a translation is given, and the table in which it is entered."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from torch import Tensor

from stages.lib.ir.builder import GraphBuilder
from stages.lib.tracing.trace_graph import MIXES_TOKENS, TraceGraph, UntraceableError


@dataclass(frozen=True)
class OperatorCall:
    """One call of an ATen operator: the graph to add to, and the meta tensors that torch returned."""

    graph: TraceGraph
    outputs: Sequence[Tensor]
    is_tokenwise: bool

    @property
    def op(self) -> GraphBuilder:
        return self.graph.op

    @property
    def out(self) -> Tensor:
        return self.outputs[0]

    def get(self, item: Any) -> ir.Value:
        """Return an operand, promoted to the result's type."""
        return self.graph.get(item, self.out.dtype)

    def axis(self, x: Tensor, dim: int) -> int:
        """Return an axis along which an operator moves or combines elements, counted from the first.

        Where a row is a chunk of a sequence, or holds several texts, tokens may meet only in kernel ops.
        """
        if self.is_tokenwise and self.graph.is_dynamic(x.shape[dim]):
            raise UntraceableError(MIXES_TOKENS)
        return dim % x.ndim


Translation = Callable[..., Any]
OPERATORS: dict[str, Translation] = {}
SIZED = {
    "arange",
    "expand",
    "full",
    "zeros",
    "ones",
    "new_empty",
    "new_zeros",
    "new_ones",
    "new_full",
    "repeat",
}
"""These operators make a dynamic result from known tensors, given a dynamic size."""


def translates(names: str) -> Callable[[Translation], Translation]:
    """Register a function as the translation of the operators named, which spaces separate."""

    def register(translation: Translation) -> Translation:
        OPERATORS.update(dict.fromkeys(names.split(), translation))
        return translation

    return register
