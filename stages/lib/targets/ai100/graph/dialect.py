"""Lowers kernel ops to standard ONNX, and to the compiler's own operators for norms and the cache.

The graph computes in float32 over narrow weights, and the compiler's `-convert-to-fp16` narrows the rest.
No index is ever out of range, so ONNX Runtime runs the very same file.
"""

from functools import partial
from typing import Any

from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.scope import Dialect, Scope
from stages.lib.quantize.schemes import FP16
from stages.lib.targets.ai100.graph import int4
from stages.lib.targets.ai100.graph.functions import FUNCTIONS
from stages.lib.targets.ai100.graph.operators import CLOUD, NORMS
from stages.lib.targets.ai100.graph.state_access import CloudStateAccess
from stages.lib.targets.ai100.graph.traced import REWRITES, separate_products
from stages.lib.targets.shared.contrib import products
from stages.lib.targets.shared.kernels import PORTABLE
from stages.lib.targets.shared.kernels.experts import experts, plain_experts


def _rms_norm(op: Scope, x: Value, weight: Any, *, epsilon: float) -> Value:
    return op.CustomRMSNorm(x, weight, domain=NORMS, epsilon=epsilon)


def _scatter_integers(op: GraphBuilder, data: Value, indices: Value, updates: Value) -> Value:
    return op.CtxScatter3DInt(data, indices, updates, domain=CLOUD)


DIALECT = Dialect(
    kernels=PORTABLE
    | {
        "Experts": partial(experts, scatter=_scatter_integers, unpacked=int4.unpacked),
        "Linear": products.linear,
        "LinearPart": products.linear_part,
        "PlainExperts": partial(plain_experts, scatter=_scatter_integers, unpacked=int4.unpacked),
        "RmsNorm": _rms_norm,
    },
    fusions=[separate_products],
    rewrites=REWRITES,
    functions=FUNCTIONS,
    holds=int4.holds,
    floats=FP16,
    state_access=CloudStateAccess(),
    linear_ops=("Linear", "LinearPart"),
)
