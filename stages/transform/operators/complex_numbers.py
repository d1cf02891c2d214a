"""Complex tensors, as some rotary embeddings use them. The graph holds each number as a pair of reals."""

import onnx_ir as ir
from torch import Tensor

from stages.transform.operators.call import OperatorCall, translates


@translates("view_as_complex view_as_real")
def _as_pairs(c: OperatorCall, x: Tensor) -> ir.Value:
    return c.graph.stored(x)
