"""Says which 4-bit weights the graph takes, and unpacks experts, which are gathered while they are packed."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.weights import Weight
from stages.lib.quantize.blocks import Blocks
from stages.lib.quantize.precision import Role


def holds(role: Role, blocks: Blocks) -> bool:
    """Return whether the kernels take these blocks. An embedding is gathered from, so it stays in floats."""
    return role != "embedding" and blocks.bits == 4 and blocks.size in (16, 32, 64, 128)


def unpacked(op: GraphBuilder, weight: Weight, tensors: Sequence[Value]) -> Value:
    """Return, as [experts, in, out], the floats that some experts' packed tensors stand for."""
    assert isinstance(weight.scheme, Blocks)
    (values, scales, *zeros), (_, rows, width), size = tensors, weight.shape, weight.scheme.size
    steps = op.Reshape(_nibbles(op, values), [0, rows, width // size, size])
    zero = float(weight.scheme.middle)
    if zeros:
        zero = op.Unsqueeze(
            op.cut(op.Reshape(_nibbles(op, zeros[0]), [0, rows, -1]), 2, 0, width // size), [3]
        )
    floats = op.Mul(op.Sub(steps, zero), op.Unsqueeze(scales, [3]))
    matrices: Value = op.Transpose(op.Reshape(floats, [0, rows, width]), perm=[0, 2, 1])
    return matrices


def _nibbles(op: GraphBuilder, packed: Value) -> Value:
    """Return the low and the high half of each byte along a fourth axis. Every step is exact in fp16."""
    packed = op.Unsqueeze(packed, [3])
    low = op.to_float(op.Mod(packed, np.uint8(16)))
    both: Value = op.Concat(low, op.Mul(op.Sub(op.to_float(packed), low), 1 / 16), axis=3)
    return both
