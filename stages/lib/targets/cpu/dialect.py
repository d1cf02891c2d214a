"""Lowers kernel ops to ONNX Runtime's native kernels, and to the portable ones where it has none."""

from collections.abc import Sequence

from onnx_ir import Value

from stages.lib.ir.scope import Dialect, Scope
from stages.lib.targets.cpu.native import CONTRIB, attention, delta_net, experts, linear, norms, rotary
from stages.lib.targets.shared.kernels import PORTABLE, tokens


def _gelu(op: Scope, x: Value, *, tanh: int) -> Value:
    return op.emit("FastGelu" if tanh else "Gelu", x, domain=CONTRIB)


def _sum(op: Scope, x: Value, *, rank: int, axes: Sequence[int], keepdims: int) -> Value:
    return op.ReduceSum(x, list(axes), keepdims=keepdims)


DIALECT = Dialect(
    kernels=PORTABLE
    | {
        "AddRmsNorm": norms.add_rms_norm,
        "Angles": rotary.angles,
        "Attention": attention.attention,
        "DeltaRule": delta_net.delta_rule,
        "Embedding": linear.embedding,
        "Experts": experts.experts,
        "Gelu": _gelu,
        "LastToken": tokens.last_tokens,
        "Linear": linear.linear,
        "PatchAttention": attention.patch_attention,
        "RmsNorm": norms.rms_norm,
        "Rotate": rotary.rotate,
        "Sum": _sum,
    },
    holds=linear.holds,
    fusions=[norms.fuse_residuals],
    opset=23,  # The first with RMSNormalization.
)
