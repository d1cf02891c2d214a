"""Edits a copy of a program's graph, so that validation can look into it.

No edit touches a weight, or the arithmetic that the comparison is about.
"""

from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.interface import LOGITS_TO_KEEP, NUM_LOGITS, Port
from stages.lib.ir.layers import LAYERS, layer_calls
from stages.lib.ir.paging import LOGIT_TOKENS
from stages.lib.targets.inspection import CHOSEN, FORCED, PEAK

_PRODUCTS = {"MatMul", "Einsum", "Conv"}
_READERS = {"MatMul", "LayerNormalization", "ReduceMean"}


def steer_routers(model: ir.Model) -> None:
    """Make each top-k report its own choice, and go on with a forced one wherever that is not negative.

    Otherwise one near-tie would change a token's experts, and all that follows from that token.
    """
    for function in _layer_functions(model):
        for number, node in enumerate([node for node in function if node.op_type == "TopK"]):
            op, (values, own) = GraphBuilder(f"{node.name}/"), node.outputs
            readers = [list(values.uses()), list(own.uses())]
            forced = op.input(FORCED)
            missing = op.Sub(op.dim(own, -1), op.dim(forced, -1))
            shaped = op.Reshape(op.Pad(forced, op.Concat([0] * 7, missing, axis=0), -1), op.Shape(own))
            chosen = op.Where(op.Less(shaped, 0), own, shaped)
            replacements = op.GatherElements(node.inputs[0], chosen, axis=-1), chosen
            for uses, new in zip(readers, replacements, strict=True):
                for reader, index in uses:
                    reader.replace_input_with(index, new)
            report = op.Identity(own)
            function.graph.insert_after(node, op.nodes)
            _add_input(model, function, forced, f"{FORCED}.{{}}.{number}")
            add_layer_output(model, function, report, f"{CHOSEN}.{{}}.{number}", ir.DataType.INT64)


def give_all_logits(model: ir.Model) -> tuple[Port, ...]:
    """Make the gather of each row's last token take its last `num_logits`, and return the new input.

    Nothing changes in a graph that has that input already, or that picks its last token in another way.
    """
    graph, added = model.graph, (Port(NUM_LOGITS, "int64", ()),)
    if any(value.name == LOGITS_TO_KEEP for value in graph.inputs):
        return added  # On the host that input may have any length, and the runtime makes it `num_logits`.
    *_, last_layer = layer_calls(graph).values()
    after = list(graph)[list(graph).index(last_layer) :]
    gathers = [node for node in after if node.op_type == "GatherND"]
    if len(gathers) != 1 or any(value.name in (NUM_LOGITS, LOGIT_TOKENS) for value in graph.inputs):
        return ()
    op, (gather,) = GraphBuilder(f"{NUM_LOGITS}/"), gathers
    graph.inputs.append(count := ir.val(NUM_LOGITS, ir.DataType.INT64, []))
    back = op.Unsqueeze(op.Range(op.Sub(count, 1), -1, -1), [1])
    gather.replace_input_with(1, op.Max(op.Sub(gather.inputs[1], back), 0))
    graph.insert_before(gather, op.nodes)
    graph.outputs[0].shape = None
    return added


def record_peaks(model: ir.Model, norms: Collection[str]) -> None:
    """Make each layer report its largest activation, which does not overflow in the host's float32."""
    for function in _layer_functions(model):
        peak = _peak(function.graph, GraphBuilder("peak/"), {*_READERS, *norms}, function.outputs[:1])
        # A peak is never negative. Unless the layer's output waits for it, ONNX Runtime leaves all peaks to
        # the end of a run, and holds every layer's attention scores until then.
        op = GraphBuilder("after_peak/")
        function.outputs[0] = op.Where(op.Less(peak, 0.0), peak, function.outputs[0])
        function.graph.extend(op.nodes)
        add_layer_output(model, function, peak, f"{PEAK}.{{}}.0", ir.DataType.FLOAT)


def _peak(
    graph: ir.Graph, op: GraphBuilder, readers: Collection[str], also: Sequence[ir.Value] = ()
) -> ir.Value:
    """Append nodes that give the largest magnitude of the watched values, in subgraphs too."""
    watched = dict.fromkeys(also)
    for node in graph:
        if node.op_type in _PRODUCTS and not _counts(node):
            watched[node.outputs[0]] = None
        if node.op_type in readers and node.inputs[0] is not None:
            watched[node.inputs[0]] = None
        if bodies := [
            attr.as_graph() for attr in node.attributes.values() if attr.type == ir.AttributeType.GRAPH
        ]:
            for body in bodies:
                body.outputs.append(_peak(body, op.nested(), readers))
            watched[_one_more_output(node, f"{node.name}/peak")] = None
    peak = op.Max(0.0, *(op.ReduceMax(op.Abs(value), keepdims=0) for value in watched))
    peak.dtype = ir.DataType.FLOAT
    graph.extend(op.nodes)
    return peak


def _counts(node: ir.Node) -> bool:
    """Return whether a product sums integers, which are no activation."""
    source = node.inputs[0].producer() if node.inputs[0] is not None else None
    if source is None or source.op_type != "Cast":
        return False
    return source.attributes["to"].as_int() != ir.DataType.FLOAT


def _layer_functions(model: ir.Model) -> list[ir.Function]:
    return [function for function in model.functions.values() if function.domain == LAYERS]


def _calls(model: ir.Model, function: ir.Function) -> Iterator[tuple[int, ir.Node]]:
    return (
        (index, call) for index, call in layer_calls(model.graph).items() if call.op_type == function.name
    )


def _add_input(model: ir.Model, function: ir.Function, value: ir.Value, name: str) -> None:
    """Give a layer's function one more input, and the main graph a port for it at each call."""
    function.inputs.append(value)
    for index, call in _calls(model, function):
        model.graph.inputs.append(port := ir.val(name.format(index), ir.DataType.INT64))
        call.resize_inputs(len(call.inputs) + 1)
        call.replace_input_with(len(call.inputs) - 1, port)


def add_layer_output(
    model: ir.Model, function: ir.Function, value: ir.Value, name: str, dtype: ir.DataType
) -> None:
    """Give a layer's function one more output, and the main graph a port for it at each call."""
    function.outputs.append(value)
    for index, call in _calls(model, function):
        model.graph.outputs.append(port := _one_more_output(call, name.format(index)))
        port.dtype = dtype


def _one_more_output(node: ir.Node, name: str) -> ir.Value:
    node.resize_outputs(len(node.outputs) + 1)
    node.outputs[-1].name = name
    return node.outputs[-1]
