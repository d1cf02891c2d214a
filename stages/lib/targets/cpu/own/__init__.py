"""Our own dialect lowers to the operators in `c/`, and to the stock ones for all that those do not cover.

A new operator is a function that c/call.h declares, a line in the list in c/operators.c, and a lowering that
calls `emit`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from stages.lib.ir.scope import Dialect, Lowering
from stages.lib.ir.weights import Weight
from stages.lib.targets.cpu import stock
from stages.lib.targets.cpu.own import fusions, mixers, states, tokenwise
from stages.lib.targets.cpu.own.adapters import AdapterInputs
from stages.lib.targets.cpu.stock.products import SQUARED_RELU


def dialect(
    layout: states.PaddedRows, adapters: AdapterInputs | None = None, copies: Sequence[Weight] = ()
) -> Dialect:
    """Return the dialect for one way of laying out tokens and state.

    `adapters` makes it take adapters. A product reads one of the `copies` in place of its weight.
    """
    lowerings: dict[str, Lowering] = {
        "Angles": tokenwise.angles,
        "Attention": partial(mixers.attention, layout),
        "ByLength": layout.by_length,
        "CausalConv": partial(mixers.convolution, layout),
        "ChunkedAttention": partial(mixers.attention, layout, chunked=1),
        "DeltaRule": partial(mixers.delta_rule, layout),
        "Experts": tokenwise.experts,
        "LastToken": layout.last_tokens,
        "Linear": partial(tokenwise.linear, adapters, copies=copies),
        "LinearAttention": partial(mixers.linear_attention, layout),
        "LookaheadAttention": partial(mixers.attention, layout, looks_ahead=True),
        "PlainExperts": partial(tokenwise.experts, **SQUARED_RELU),
        "RmsNorm": tokenwise.rms_norm,
        "Sum": tokenwise.total,
    }
    return replace(
        stock.DIALECT,
        kernels={**stock.DIALECT.kernels, **lowerings},
        fusions=fusions.FUSIONS,
        rewrites=tokenwise.REWRITES,
    )
