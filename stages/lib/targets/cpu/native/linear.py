"""Matrices stay [out, in], so an embedding that is tied to the output is stored once."""

from onnx_ir import Value

from stages.lib.ir.scope import Scope
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.quantize.blocks import Blocks
from stages.lib.targets.cpu.native import CONTRIB, INT8_ACTIVATIONS


def linear(op: Scope, x: Value, matrix: WeightSpec, bias: WeightSpec | None = None) -> Value:
    weight = op.weight(matrix)
    if not isinstance(blocks := weight.format, Blocks):
        product = op.FusedMatMul(x, matrix, domain=CONTRIB, transB=1)
        return product if bias is None else op.Add(product, bias)
    rows, width = matrix.shape
    levels, scales = op.parts(weight, (rows, width // blocks.size, blocks.size * blocks.bits // 8))
    return op.MatMulNBits(
        *(x, levels, scales, None, None, bias),
        domain=CONTRIB,
        N=rows,
        K=width,
        bits=blocks.bits,
        block_size=blocks.size,
        accuracy_level=INT8_ACTIVATIONS,
    )


def embedding(op: Scope, ids: Value, table: WeightSpec) -> Value:
    weight = op.weight(table)
    if not isinstance(blocks := weight.format, Blocks):
        return op.Gather(table, ids)
    levels, scales = op.parts(weight)
    return op.GatherBlockQuantized(
        levels, ids, scales, domain=CONTRIB, bits=blocks.bits, block_size=blocks.size, quantize_axis=1
    )
