"""A language graph cut at its layers' inputs, so that only one layer's weights are in memory at a time."""

import itertools
from dataclasses import dataclass

import onnx_ir as ir

from stages.errors import UnsupportedError
from stages.lib.ir.layers import layer_calls
from stages.lib.ir.patterns import prune

HIDDEN_IN, HIDDEN_OUT = "hidden_in", "hidden_out"


@dataclass(frozen=True)
class Segment:
    start: int | None = None
    """From this layer's input; None is from the tokens."""
    stop: int | None = None
    """Up to this layer's input; None is up to the logits."""

    def __str__(self) -> str:
        return "the embedding" if self.start is None else f"layer {self.start}"

    def cut(self, model: ir.Model) -> None:
        if self == WHOLE:
            return
        graph, calls = model.graph, layer_calls(model.graph)
        outside = [call for index, call in calls.items() if index != self.start]
        outputs = [value for value in graph.outputs if value.producer() not in outside]
        if self.stop is not None:
            end = ir.node("Identity", [calls[self.stop].inputs[0]], name=HIDDEN_OUT)
            graph.append(end)
            outputs[0] = end.outputs[0]
            outputs[0].name, outputs[0].dtype = HIDDEN_OUT, ir.DataType.FLOAT
        graph.outputs[:] = outputs
        if self.start is not None:
            graph.inputs.append(
                given := ir.val(HIDDEN_IN, ir.DataType.FLOAT, ["batch_size", "seq_len", None])
            )
            hidden = calls[self.start].inputs[0]
            assert hidden is not None
            hidden.replace_all_uses_with(given)
        prune(graph)
        if any(call.graph is graph for call in outside):
            raise UnsupportedError(
                "This model's layers share more than their hidden state, so it cannot be validated one layer "
                "at a time. Set validate.layerwise=false on a machine that holds it, or until=compile."
            )
        graph.inputs[:] = [value for value in graph.inputs if value.uses()]
        for name in [name for name, value in graph.initializers.items() if not value.uses()]:
            del graph.initializers[name]


WHOLE = Segment()


def by_layer(layers: int) -> list[Segment]:
    cuts = [None, *range(layers), None]
    return [Segment(start, stop) for start, stop in itertools.pairwise(cuts)]
