"""Translates matrix products. One with a parameter becomes the Linear kernel op."""

import re

import onnx_ir as ir
from torch import Tensor

from stages.lib.ir.weight_spec import KERNELS
from stages.lib.quantize.precision import Role
from stages.lib.tracing.operators.call import OperatorCall, translates

_ROLES: dict[Role, str] = {
    # Small matrices whose outputs choose experts or tokens, or set a decay or gain, where errors compound.
    # So are those after pooling, which run once for each text.
    "control": r"(gate|router|router\.layer|shared_expert_gate|in_proj_a|in_proj_b|in_proj_ba"
    r"|block_inject_weight|indexer\.weights_proj"
    r"|(pre_)?classifier(\.\w+)?|(pooler|head)\.dense|score|\d+_Dense\.\w+)\.weight",
    # Small beside the rest, yet at 4 bits it makes a quarter of SmolLM2's KL.
    "sensitive": r"v_proj\.weight",
    "embedding": r"(lm_head|embed_out|embed_tokens|embed_in|wte|word_embeddings)\.weight",
}


def _project(
    c: OperatorCall, x: Tensor, weight: Tensor, bias: Tensor | None, *, transposed: bool
) -> ir.Value:
    if c.graph.is_parameter(weight) and weight.ndim == 2 and (bias is None or c.graph.is_parameter(bias)):
        matrix = c.graph.weight(weight, _linear_role(c.graph.name(weight)), transposed=transposed)
        return c.op.Linear(c.get(x), matrix, *([] if bias is None else [c.get(bias)]), domain=KERNELS)
    c.axis(x, -1)
    product = c.op.MatMul(c.get(x), c.get(weight) if transposed else c.op.Transpose(c.get(weight)))
    return product if bias is None else c.op.Add(product, c.get(bias))


@translates("linear")
def _linear(c: OperatorCall, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> ir.Value:
    return _project(c, x, weight, bias, transposed=False)


@translates("matmul mm bmm")
def _matmul(c: OperatorCall, a: Tensor, b: Tensor) -> ir.Value:
    return _project(c, a, b, None, transposed=True)


@translates("addmm baddbmm")
def _addmm(
    c: OperatorCall, bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> ir.Value:
    if alpha == beta == 1:
        return _project(c, a, b, bias, transposed=True)
    return c.op.Add(c.op.Mul(_matmul(c, a, b), c.get(alpha)), c.op.Mul(c.get(bias), c.get(beta)))


def _linear_role(parameter: str) -> Role:
    """Return the role of the weight with this name, which says how much rounding it can bear."""
    return next((role for role, name in _ROLES.items() if re.search(rf"(^|\.){name}$", parameter)), "matrix")
