"""Lowers the gated delta rule in float32. The operator keeps its state as [heads, value, key]."""

from onnx_ir import Value

from stages.lib.ir.scope import LayerScope, MainScope
from stages.lib.ir.states import RECURRENT
from stages.lib.targets.cpu.native import CONTRIB
from stages.lib.targets.shared.kernels import tokens


def delta_rule(
    op: LayerScope,
    qkv: Value,
    log_decay: Value,
    strength: Value,
    *,
    key_heads: int,
    value_heads: int,
    key_width: int,
    value_width: int,
) -> Value:
    state = op.Mul(op.state(RECURRENT, value_heads, value_width, key_width), op.shared(_keeps_state))
    gates = [op.Mul(gate, op.shared(_real_mask)) for gate in (log_decay, strength)]
    result, state = op.GatedDeltaNet(
        qkv, None, None, None, *gates, state, domain=CONTRIB, outputs=2, qk_l2_norm=1
    )
    op.retain(RECURRENT, state)
    return result


def _keeps_state(main: MainScope) -> Value:
    return main.to_float(main.Not(main.once(tokens.starts_afresh)))


def _real_mask(main: MainScope) -> Value:
    return main.to_float(main.once(tokens.is_real))
