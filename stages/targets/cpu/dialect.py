"""The CPU's graph: ONNX Runtime's native kernels, and the portable ones where it has none."""

from collections.abc import Sequence
from typing import Any

from onnx_ir import Value

from stages.export.scope import Dialect, Scope
from stages.kernels import PORTABLE
from stages.targets.cpu.native import CONTRIB, attention, delta_net, experts, linear, rotary


def _rms_norm(op: Scope, x: Value, weight: Any, *, epsilon: float) -> Value:
    return op.RMSNormalization(x, weight, axis=-1, epsilon=epsilon)


def _gelu(op: Scope, x: Value, *, tanh: int) -> Value:
    return op.emit("FastGelu" if tanh else "Gelu", x, domain=CONTRIB)


def _sum(op: Scope, x: Value, *, rank: int, axes: Sequence[int], keepdims: int) -> Value:
    return op.ReduceSum(x, list(axes), keepdims=keepdims)


DIALECT = Dialect(
    kernels=PORTABLE
    | {
        "Angles": rotary.angles,
        "Attention": attention.attention,
        "DeltaRule": delta_net.delta_rule,
        "Embedding": linear.embedding,
        "Experts": experts.experts,
        "Gelu": _gelu,
        "Linear": linear.linear,
        "PatchAttention": attention.patch_attention,
        "RmsNorm": _rms_norm,
        "Rotate": rotary.rotate,
        "Sum": _sum,
    },
    opset=23,  # The first with RMSNormalization.
)
