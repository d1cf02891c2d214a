"""Reads and writes state through the compiler's own operators, called as QEfficient calls them."""

import numpy as np
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.state_access import StateAccess
from stages.lib.ir.states import CONVOLUTION
from stages.lib.targets.ai100.graph.operators import CLOUD


class CloudStateAccess(StateAccess):
    def write(
        self, op: GraphBuilder, state: Value, slots: Value | None, places: Value, chunk: Value
    ) -> Value:
        if slots is None:
            return op.CtxScatter(state, places, chunk, domain=CLOUD)
        return op.CtxScatterCB(state, slots, places, chunk, domain=CLOUD)

    def read(self, op: GraphBuilder, state: Value, slots: Value | None, places: Value) -> Value:
        count = op.Gather(op.Shape(places), 2)
        if slots is None:
            return op.CtxGather(state, places, count, domain=CLOUD)
        return op.CtxGatherCB(state, slots, places, count, domain=CLOUD)

    def read_block(self, op: GraphBuilder, state: Value, slots: Value | None, places: Value) -> Value:
        if slots is None:
            each_head = op.Expand(places, op.Concat([1], op.dim(state, 1), [1], axis=0))
            return op.CtxGatherBlockedKV(state, each_head, domain=CLOUD)
        return op.CtxGatherBlockedKVCB(state, slots, places, domain=CLOUD)

    def read_slots(self, op: GraphBuilder, state: Value, slots: Value, name: str, *shape: int) -> Value:
        heads, places, width = shape
        if name != CONVOLUTION.name:
            return self.read(op, state, slots, op.value(np.arange(places)[None, None]))
        state, channels = op.Reshape(state, [0, -1, width]), np.arange(heads * places)[None]
        return op.Reshape(op.CtxGatherCB3D(state, slots, channels, domain=CLOUD), [0, *shape])

    def write_slots(
        self, op: GraphBuilder, state: Value, slots: Value, rows: Value, name: str, *shape: int
    ) -> Value:
        heads, places, width = shape
        if name != CONVOLUTION.name:
            return self.write(op, state, slots, op.Expand(np.arange(places)[None], op.Shape(slots)), rows)
        state, rows = (op.Reshape(x, [0, -1, width]) for x in (state, rows))
        channels = np.arange(heads * places)[None]
        return op.Reshape(op.CtxScatterCB3D(state, slots, channels, rows, domain=CLOUD), [0, *shape])
