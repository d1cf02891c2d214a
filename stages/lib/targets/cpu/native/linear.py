"""Products with constant matrices, and look-ups in them, by ONNX Runtime's own operators.

Matrices stay [out, in], so an embedding that is tied to the output matrix is stored once.
"""

from onnx_ir import Value

from stages.lib.ir.scope import Scope
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.quantize.blocks import Blocks
from stages.lib.quantize.precision import Role
from stages.lib.targets.cpu.native import CONTRIB, INT8_ACTIVATIONS


def holds(role: Role, blocks: Blocks) -> bool:
    """Return whether the operators take these blocks. The answer is the same for every role."""
    return blocks.size in (16, 32, 64, 128, 256)


def linear(op: Scope, x: Value, matrix: WeightSpec, bias: WeightSpec | None = None) -> Value:
    weight = op.weight(matrix)
    if not isinstance(blocks := weight.scheme, Blocks):
        product = op.FusedMatMul(x, matrix, domain=CONTRIB, transB=1)
        return product if bias is None else op.Add(product, bias)
    rows, width = matrix.shape
    values, scales, *zeros = op.parts(weight, (rows, width // blocks.size, blocks.size * blocks.bits // 8))
    return op.MatMulNBits(
        *(op.in_column_order(x, weight), values, scales, zeros[0] if zeros else None, None, bias),
        domain=CONTRIB,
        N=rows,
        K=width,
        bits=blocks.bits,
        block_size=blocks.size,
        accuracy_level=INT8_ACTIVATIONS,
    )


def embedding(op: Scope, ids: Value, table: WeightSpec) -> Value:
    weight = op.weight(table)
    if not isinstance(blocks := weight.scheme, Blocks):
        return op.Gather(table, ids)
    values, scales, *zeros = op.parts(weight)
    return op.GatherBlockQuantized(
        values, ids, scales, *zeros, domain=CONTRIB, bits=blocks.bits, block_size=blocks.size, quantize_axis=1
    )
