"""State that sums up all earlier tokens, and so must be cleared when a row starts a new sequence."""

from collections.abc import Callable

from onnx_ir import Value

from stages.lib.ir.scope import LayerScope
from stages.lib.ir.states import State
from stages.lib.targets.shared.kernels import tokens


def recall(op: LayerScope, state: State, *shape: int) -> tuple[Value, Callable[[Value], None]]:
    """Return the state of this chunk's rows, and a function that takes their new state."""
    stored = op.state(state, *shape)
    slots = op.shared(tokens.slots) if op.options.slots else None
    own = stored if slots is None else op.GatherND(stored, slots)

    def keep(new: Value) -> None:
        op.retain(state, new if slots is None else op.ScatterND(stored, slots, new))

    return op.Where(op.shared(tokens.starts_afresh), 0.0, own), keep
