"""Replaces x / sqrt(mean(x^2) + eps), times w or 1 + w if there is one, with the RmsNorm kernel op."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.ir.builder import GraphBuilder, attributes, constant
from stages.lib.ir.patterns import matches
from stages.lib.ir.weight_spec import KERNELS
from stages.lib.tracing.trace_graph import weight_node, weight_spec_of

_MEAN = ("Add", "mean", "epsilon")
_NORMALISED = (
    ("Mul", "x", ("Div", "one", ("Sqrt", _MEAN))),
    ("Mul", "x", ("Pow", _MEAN, "minus_half")),
    ("Div", "x", ("Sqrt", _MEAN)),
)
_EXPECTED = {"one": 1, "two": 2, "minus_half": -0.5}


def find_rms_norm(op: GraphBuilder, node: ir.Node) -> ir.Value | None:
    """Return the kernel op that computes the node's output, or None if the node ends no RMS norm."""
    return _unscaled(op, node.outputs[0]) or _scaled(op, node.outputs[0])


def _unscaled(op: GraphBuilder, value: ir.Value) -> ir.Value | None:
    for outer in (bound for pattern in _NORMALISED for bound in matches(pattern, value)):
        for bound in matches(("ReduceMean", ("Pow", "x", "two")), outer["mean"], outer):
            shape: Any = bound["x"].shape
            mean: Any = bound["mean"].producer()
            epsilon = constant(bound["epsilon"])
            numbers = all(np.array_equal(constant(bound[k]), n) for k, n in _EXPECTED.items() if k in bound)  # type: ignore[arg-type]
            last_axis = list(attributes(mean)["axes"]) == [len(shape) - 1] and attributes(mean)["keepdims"]
            if numbers and last_axis and epsilon is not None and epsilon.size == 1:
                ones = np.ones(shape[-1], np.float32)
                return op.RmsNorm(bound["x"], ones, domain=KERNELS, epsilon=epsilon.item())
    return None


def _scaled(op: GraphBuilder, value: ir.Value) -> ir.Value | None:
    for scale in ("weight", ("Add", "weight", "offset")):
        for bound in matches(("Mul", "norm", scale), value):
            norm, spec = bound["norm"].producer(), weight_spec_of(bound["weight"])
            offset = constant(bound["offset"]) if "offset" in bound else np.zeros(())
            if (
                norm is None
                or norm.op_type != "RmsNorm"
                or spec is None
                or offset is None
                or offset.size != 1
            ):
                continue
            ones = constant(norm.inputs[1])
            if ones is not None and ones.shape == spec.shape and (ones == 1).all():
                weight = weight_node(op, replace(spec, offset=offset.item()))
                return op.RmsNorm(norm.inputs[0], weight, domain=KERNELS, **attributes(norm))
    return None
