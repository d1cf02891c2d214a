"""Lowers the ops that treat each token by itself, so that its bits do not depend on the tokens beside it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from onnx_ir import Value

from stages.lib.ir.scope import Scope
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.ir.weights import Weight
from stages.lib.quantize.blocks import Blocks
from stages.lib.targets.cpu.own.adapters import AdapterInputs
from stages.lib.targets.cpu.own.operators import emit
from stages.lib.targets.cpu.stock import products, rotary


def linear(
    adapters: AdapterInputs | None,
    op: Scope,
    x: Value,
    matrix: WeightSpec,
    bias: WeightSpec | None = None,
    norm: Any = None,
    residual: Value | None = None,
    *,
    copies: Sequence[Weight] = (),
    **fused: Any,
) -> Value:
    weight = next((copy for copy in copies if copy.spec == matrix), op.weight(matrix))
    if weight.is_reordered and norm is not None:
        x, norm = rms_norm(op, x, norm, epsilon=fused.pop("epsilon")), None
    inputs = op.in_column_order(x, weight), *_matrix(op, weight, bias), norm, residual
    adapting = adapters.of(op, weight) if adapters else ()
    return emit(op, "Linear", *inputs, *adapting, **_scheme(weight), **fused)


def experts(
    op: Scope,
    x: Value,
    chosen: Value,
    routing_weights: Value,
    *matrices: Any,
    k: int,
    interleaved: int,
    doubled: bool = False,
    **activation: float,
) -> Value:
    inward, outward = products.expert_weights(op, *matrices, interleaved=interleaved, doubled=doubled)
    inputs = x, chosen, routing_weights, *_matrix(op, *inward), *_matrix(op, *outward)
    return emit(op, "Experts", *inputs, **_scheme(inward[0]), **activation)


def rms_norm(op: Scope, x: Value, weight: Any, gate: Value | None = None, *, epsilon: float) -> Value:
    return emit(op, "Norm", x, weight, gate, epsilon=epsilon)


def angles(op: Scope, position_ids: Value, **settings: Any) -> tuple[Value, Value]:
    return rotary.angles(op, position_ids, emit=partial(emit, op), **settings)


def total(op: Scope, x: Value, *, axes: Sequence[int], keepdims: int, **_: int) -> Value:
    """Sum in order. The order of ReduceSum's terms depends on where a token's row lies in memory."""
    for axis in sorted(axes, reverse=True):
        x = op.Gather(op.CumSum(x, axis), [-1] if keepdims else -1, axis=axis)
    return x


def _mean(op: Scope, x: Value, *, outputs: int, axes: Sequence[int], keepdims: int = 1) -> Value:
    count = op.ReduceProd(op.Gather(op.Shape(x), list(axes)), keepdims=0)
    return op.Div(total(op, x, axes=axes, keepdims=keepdims), op.to_float(count))


def _function(op_type: str, op: Scope, x: Value | WeightSpec, *, outputs: int) -> Value:
    # ONNX Runtime works out a function of a weight once, but only with its own operators.
    return op.emit(op_type, x) if isinstance(x, WeightSpec) else emit(op, op_type, x)


REWRITES: dict[str, Any] = {name: partial(_function, name) for name in ("Cos", "Sin", "Log", "Softplus")}
REWRITES["ReduceMean"] = _mean


def _matrix(op: Scope, weight: Weight, bias: WeightSpec | None) -> list[Any]:
    """Return a matrix's four inputs. Scales stay as they are stored, since widening would copy them."""
    parts = op.stored_parts(weight) if isinstance(weight.scheme, Blocks) else [op.floats(weight)]
    return [*parts, *[None] * (3 - len(parts)), bias]


def _scheme(weight: Weight) -> dict[str, int]:
    if isinstance(blocks := weight.scheme, Blocks):
        return {"bits": blocks.bits, "block_size": blocks.size, "terms": 1}
    return {"bits": 32}
