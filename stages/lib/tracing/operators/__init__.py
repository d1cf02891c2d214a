"""Translates ATen operators into ONNX, using only what every target supports.

A translation takes the operator's own arguments. One that is missing here is decomposed by torch.
"""

from stages.lib.tracing.operators import (
    complex_numbers,
    elementwise,
    indexing,
    patches,
    products,
    reductions,
    shapes,
)
from stages.lib.tracing.operators.call import OPERATORS, SIZED, OperatorCall

__all__ = [
    "OPERATORS",
    "SIZED",
    "OperatorCall",
    "complex_numbers",
    "elementwise",
    "indexing",
    "patches",
    "products",
    "reductions",
    "shapes",
]
