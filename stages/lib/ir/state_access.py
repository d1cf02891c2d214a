"""The operators through which lowerings read and write state."""

from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder


class StateAccess:
    """Indexes states with standard ONNX. A target with operators of its own for that overrides the methods.

    A state is [slots, heads, places, width]. `slots` is [batch, 1], or None where row b has slot b.
    """

    def write(
        self, op: GraphBuilder, state: Value, slots: Value | None, places: Value, chunk: Value
    ) -> Value:
        """Return the state with `chunk` [batch, heads, seq, width] written at `places` [batch, seq]."""
        return op.ScatterND(state, _indices(op, state, slots, op.Unsqueeze(places, [1])), chunk)

    def read(self, op: GraphBuilder, state: Value, slots: Value | None, places: Value) -> Value:
        """Return what the state holds at `places` [batch, 1, count], as [batch, heads, count, width]."""
        return op.GatherND(state, _indices(op, state, slots, places))

    def read_all(self, op: GraphBuilder, state: Value, slots: Value | None, places: Value) -> Value:
        """Do as `read` does, where `places` are all of the state's in order, but for those that are empty."""
        return self.read(op, state, slots, places)

    def read_block(self, op: GraphBuilder, state: Value, slots: Value | None, places: Value) -> Value:
        """Do as `read` does, for one of several blocks that together make up the state."""
        return self.read(op, state, slots, places)

    def read_slots(self, op: GraphBuilder, state: Value, slots: Value, name: str, *shape: int) -> Value:
        """Return all that the rows' slots hold of the state of that name, which has `shape` in each slot."""
        return op.GatherND(state, slots)

    def write_slots(
        self, op: GraphBuilder, state: Value, slots: Value, rows: Value, name: str, *shape: int
    ) -> Value:
        """Return the state with the rows' slots replaced."""
        return op.ScatterND(state, slots, rows)


def _indices(op: GraphBuilder, state: Value, slots: Value | None, places: Value) -> Value:
    """Return the slot, head and place of each vector, as [batch, heads, count, 3]."""
    batch, heads = op.dim(places, 0), op.dim(state, 1)
    coordinates = (
        op.Reshape(op.count(batch) if slots is None else slots, [-1, 1, 1, 1]),
        op.Reshape(op.count(heads), [1, -1, 1, 1]),
        op.Unsqueeze(places, [3]),
    )
    shape = op.Concat(batch, heads, op.dim(places, 2), [1], axis=0)
    return op.Concat(*(op.Expand(coordinate, shape) for coordinate in coordinates), axis=3)
