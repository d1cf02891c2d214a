"""Cuts a language graph at its layers' inputs, so that one layer's weights are in memory at a time."""

import onnx_ir as ir

from stages.errors import UnsupportedError
from stages.lib.ir.interface import FINAL_HIDDEN
from stages.lib.ir.layers import layer_calls
from stages.lib.ir.paging import is_pool
from stages.lib.ir.patterns import prune
from stages.lib.targets.inspection import HIDDEN_IN, HIDDEN_OUT, WHOLE, Segment


def cut(model: ir.Model, segment: Segment) -> None:
    """Remove all that lies outside the segment, and give it ports for the hidden state at its ends."""
    if segment == WHOLE:
        return
    graph, calls = model.graph, layer_calls(model.graph)
    outside = [call for index, call in calls.items() if index != segment.start]
    outputs = [value for value in graph.outputs if value.producer() not in outside]
    if segment.stop is not None:
        end = ir.node("Identity", [calls[segment.stop].inputs[0]], name=HIDDEN_OUT)
        graph.append(end)
        outputs = [value for value in outputs if value.name != FINAL_HIDDEN]
        outputs[0] = end.outputs[0]
        outputs[0].name, outputs[0].dtype = HIDDEN_OUT, ir.DataType.FLOAT
    graph.outputs[:] = outputs
    if segment.start is not None:
        graph.inputs.append(given := ir.val(HIDDEN_IN, ir.DataType.FLOAT, ["batch_size", "seq_len", None]))
        hidden = calls[segment.start].inputs[0]
        assert hidden is not None
        hidden.replace_all_uses_with(given)
    prune(graph)
    if any(call.graph is graph for call in outside):
        raise UnsupportedError(
            "This model's layers share more than their hidden state, so it cannot be validated one layer "
            "at a time. Set validate.layerwise=false on a machine that holds it, or until=compile."
        )
    # The pools stay, since the runtime knows a paged graph by them.
    graph.inputs[:] = [value for value in graph.inputs if value.uses() or is_pool(str(value.name))]
    for name in [name for name, value in graph.initializers.items() if not value.uses()]:
        del graph.initializers[name]
