"""State that sums up all earlier tokens, and so must be cleared when a row starts a new sequence."""

from collections.abc import Callable

from onnx_ir import Value

from stages.lib.ir.scope import LayerScope
from stages.lib.ir.states import State
from stages.lib.targets.shared.kernels import tokens


def recall(op: LayerScope, state: State, *shape: int) -> tuple[Value, Callable[[Value], None]]:
    """Return the state of this chunk's rows, and a function that takes their new state."""
    stored, access = op.state(state, *shape), op.options.state_access
    slots = tokens.slots_of(op)
    own = stored if slots is None else access.read_slots(op, stored, slots, state.name, *shape)

    def keep(new: Value) -> None:
        if slots is not None:
            new = access.write_slots(op, stored, slots, new, state.name, *shape)
        op.retain(state, new)

    return op.Where(op.shared(tokens.starts_afresh), 0.0, own), keep
