"""Translates the complex tensors of some rotary embeddings. The graph holds a number as a pair of reals."""

import onnx_ir as ir
from torch import Tensor

from stages.lib.tracing.operators.call import OperatorCall, translates


@translates("view_as_complex view_as_real")
def _as_pairs(c: OperatorCall, x: Tensor) -> ir.Value:
    return c.graph.stored(x)
