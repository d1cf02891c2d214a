"""Translates arithmetic, comparisons and casts."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from stages.lib.ir.weight_spec import KERNELS
from stages.lib.tracing.operators.call import OPERATORS, OperatorCall, Translation, translates
from stages.lib.tracing.trace_graph import UntraceableError


def _direct(op_type: str) -> Translation:
    return lambda c, *operands: c.op.emit(op_type, *map(c.get, operands))


def _comparison(op_type: str) -> Translation:
    def translate(c: OperatorCall, a: Tensor, b: Any) -> ir.Value:
        dtype = torch.result_type(a, b)
        return c.op.emit(op_type, c.graph.get(a, dtype), c.graph.get(b, dtype))

    return translate


for _name in ("Abs", "Neg", "Sign", "Floor", "Ceil", "Relu", "Mul"):
    OPERATORS[_name.lower()] = _direct(_name)
for _name in ("Exp", "Log", "Sqrt", "Sin", "Cos", "Tanh", "Sigmoid", "Erf"):
    OPERATORS[_name.lower()] = _direct(_name)
OPERATORS |= {"maximum": _direct("Max"), "minimum": _direct("Min"), "pow": _direct("Pow")}
OPERATORS |= {"clamp_min": _direct("Max"), "clamp_max": _direct("Min")}
OPERATORS |= {"eq": _comparison("Equal"), "gt": _comparison("Greater"), "lt": _comparison("Less")}
OPERATORS |= {"ge": _comparison("GreaterOrEqual"), "le": _comparison("LessOrEqual")}


@translates("ne")
def _ne(c: OperatorCall, a: Tensor, b: Any) -> ir.Value:
    return c.op.Not(OPERATORS["eq"](c, a, b))


def _logical(op_type: str) -> Translation:
    def translate(c: OperatorCall, *operands: Any) -> ir.Value:
        if c.out.dtype != torch.bool:
            raise UntraceableError("it works on the bits of integers")
        return c.op.emit(op_type, *map(c.get, operands))

    return translate


for _name in ("Not", "And", "Or"):
    translates(f"logical_{_name} bitwise_{_name}".lower())(_logical(_name))


def _scaled(c: OperatorCall, x: Any, alpha: float) -> ir.Value:
    return c.get(x) if alpha == 1 else c.op.Mul(c.get(x), c.get(alpha))


@translates("add")
def _add(c: OperatorCall, a: Tensor, b: Any, alpha: float = 1) -> ir.Value:
    return c.op.Add(c.get(a), _scaled(c, b, alpha))


@translates("sub")
def _sub(c: OperatorCall, a: Tensor, b: Any, alpha: float = 1) -> ir.Value:
    return c.op.Sub(c.get(a), _scaled(c, b, alpha))


@translates("rsub")
def _rsub(c: OperatorCall, a: Tensor, b: Any, alpha: float = 1) -> ir.Value:
    return _sub(c, b, a, alpha)


@translates("div true_divide")
def _div(c: OperatorCall, a: Tensor, b: Any, rounding_mode: str | None = None) -> ir.Value:
    if rounding_mode == "trunc" and c.out.is_floating_point():
        raise UntraceableError("it uses a division that truncates, which has no ONNX form here")
    return _floor_divide(c, a, b) if rounding_mode == "floor" else c.op.Div(c.get(a), c.get(b))


@translates("floor_divide")
def _floor_divide(c: OperatorCall, a: Tensor, b: Any) -> ir.Value:
    if c.out.is_floating_point():
        return c.op.Floor(c.op.Div(c.get(a), c.get(b)))
    return c.op.Div(c.op.Sub(c.get(a), _remainder(c, a, b)), c.get(b))


@translates("remainder")
def _remainder(c: OperatorCall, a: Tensor, b: Any) -> ir.Value:
    if c.out.is_floating_point():
        return c.op.Sub(c.get(a), c.op.Mul(_floor_divide(c, a, b), c.get(b)))
    return c.op.Mod(c.get(a), c.get(b))


@translates("reciprocal")
def _reciprocal(c: OperatorCall, x: Tensor) -> ir.Value:
    return c.op.Div(1.0, c.get(x))


@translates("rsqrt")
def _rsqrt(c: OperatorCall, x: Tensor) -> ir.Value:
    return c.op.Div(1.0, c.op.Sqrt(c.get(x)))


@translates("expm1")
def _expm1(c: OperatorCall, x: Tensor) -> ir.Value:
    return c.op.Sub(c.op.Exp(c.get(x)), 1.0)


@translates("log1p")
def _log1p(c: OperatorCall, x: Tensor) -> ir.Value:
    return c.op.Log(c.op.Add(c.get(x), 1.0))


@translates("square")
def _square(c: OperatorCall, x: Tensor) -> ir.Value:
    return c.op.Pow(c.get(x), c.get(2))


@translates("silu")
def _silu(c: OperatorCall, x: Tensor) -> ir.Value:
    return c.op.silu(c.get(x))


@translates("gelu")
def _gelu(c: OperatorCall, x: Tensor, approximate: str = "none") -> ir.Value:
    return c.op.Gelu(c.get(x), domain=KERNELS, tanh=int(approximate == "tanh"))


@translates("softplus")
def _softplus(c: OperatorCall, x: Tensor, beta: float = 1, threshold: float = 20) -> ir.Value:
    result = c.op.Softplus(_scaled(c, x, beta))
    return result if beta == 1 else c.op.Div(result, float(beta))


@translates("clamp clip")
def _clamp(c: OperatorCall, x: Tensor, min: Any = None, max: Any = None) -> ir.Value:
    result = c.get(x) if min is None else c.op.Max(c.get(x), c.get(min))
    return result if max is None else c.op.Min(result, c.get(max))


@translates("where")
def _where(c: OperatorCall, condition: Tensor, a: Any, b: Any) -> ir.Value:
    return c.op.Where(c.graph.get(condition), c.get(a), c.get(b))


@translates("masked_fill")
def _masked_fill(c: OperatorCall, x: Tensor, mask: Tensor, fill: Any) -> ir.Value:
    return _where(c, mask, fill, x)


@translates("to to_copy type_as contiguous clone detach alias dropout lift_fresh")
def _same(c: OperatorCall, x: Tensor, *_: Any, **__: Any) -> ir.Value:
    return c.get(x)
