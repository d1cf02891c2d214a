"""Lowers kernel ops to the portable kernels, and to the compiler's own operators for norms and the cache.

The graph computes in float32 over fp16 weights, and the compiler's `-convert-to-fp16` narrows the rest.
No index is ever out of range, so ONNX Runtime runs the very same file.
"""

from functools import partial
from typing import Any

from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.scope import Dialect, LayerScope, MainScope, Scope
from stages.lib.targets.ai100.functions import FUNCTIONS
from stages.lib.targets.ai100.operators import CLOUD, NORMS
from stages.lib.targets.ai100.traced import REWRITES, separate_products
from stages.lib.targets.shared.kernels import PORTABLE, tokens
from stages.lib.targets.shared.kernels.attention import all_positions, attention, write_positions
from stages.lib.targets.shared.kernels.experts import experts
from stages.lib.targets.shared.kernels.linear import linear_part


def _rms_norm(op: Scope, x: Value, weight: Any, *, epsilon: float) -> Value:
    return op.CustomRMSNorm(x, weight, domain=NORMS, epsilon=epsilon)


def _scatter_integers(op: GraphBuilder, data: Value, indices: Value, updates: Value) -> Value:
    return op.CtxScatter3DInt(data, indices, updates, domain=CLOUD)


def _remember(op: LayerScope, cache: Value, chunk: Value) -> tuple[Value, Value]:
    suffix, slots = ("CB", [op.shared(tokens.slots)]) if op.options.slots else ("", [])
    cache = op.emit(f"CtxScatter{suffix}", cache, *slots, op.shared(write_positions), chunk, domain=CLOUD)
    length = op.Gather(op.Shape(cache), 2)
    return cache, op.emit(
        f"CtxGather{suffix}", cache, *slots, op.shared(_read_positions), length, domain=CLOUD
    )


def _read_positions(main: MainScope) -> Value:
    """Return the positions to read, as [batch, 1, context]. Those past a row's last token become 0."""
    positions = main.once(all_positions)
    return main.Unsqueeze(
        main.Where(main.Greater(positions, main.once(tokens.last_position)), 0, positions), [1]
    )


DIALECT = Dialect(
    kernels=PORTABLE
    | {
        "Attention": partial(attention, remember=_remember),
        "Experts": partial(experts, scatter=_scatter_integers),
        "LinearPart": linear_part,
        "RmsNorm": _rms_norm,
    },
    fusions=[separate_products],
    rewrites=REWRITES,
    functions=FUNCTIONS,
)
