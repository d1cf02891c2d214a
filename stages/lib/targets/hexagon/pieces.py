"""Fixes a program's shapes, and cuts it by layers into pieces whose weights fit one binary.

Only the outputs of layers pass from piece to piece. Each piece works out for itself what all layers share,
such as masks. No weight is read here.
"""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.interface import NUM_LOGITS, RETAINED
from stages.lib.ir.layers import layer_calls
from stages.lib.ir.lowering import serialised
from stages.lib.ir.patterns import prune, rewrite
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.targets.hexagon.layout import Layout, Variant
from stages.lib.targets.shared.host import ort
from stages.lib.targets.shared.kernels.state import SHORT_OR_LONG

_Types = dict[str, tuple[ir.DataType, Sequence[int]]]
"""Holds the type and the shape of tensors by their names."""
_FATAL_ONLY = 4


def write_pieces(model: ir.Model, spec: ProgramSpec, binary_bytes: int, out: Path) -> None:
    """Write an ONNX file for each piece of each variant, and the layout that lists them."""
    out.mkdir()
    spans, variants = _spans(model.graph, binary_bytes), []
    states = {port.name for port in spec.interface.states}
    for name, symbols in zip(_variant_names(spec), spec.specializations, strict=True):
        names = [f"{name}.{number}" for number in range(len(spans))] if len(spans) > 1 else [name]
        is_step = symbols.get("seq_len", 1) <= spec.context.longest_step
        num_logits = symbols.get("seq_len", 1) if is_step else 1
        pieces = {piece: (span, num_logits) for piece, span in zip(names, spans, strict=True)}
        has_all_logits = NUM_LOGITS in spec.interface.names and not is_step
        if all_logits := "all_logits" if has_all_logits else None:
            pieces[all_logits] = spans[-1][-1:], symbols["seq_len"]
        for piece, graph in _cut(_in_one_form(model, is_step), symbols, pieces, states).items():
            (out / f"{piece}.onnx").write_bytes(serialised(graph))
        variants.append(Variant(symbols, tuple(names), all_logits))
    binaries = list(zip(*(variant.pieces for variant in variants), strict=True))
    binaries[-1] += tuple(variant.all_logits for variant in variants if variant.all_logits)
    Layout(tuple(variants), tuple(binaries)).write(out)


def _variant_names(spec: ProgramSpec) -> list[str]:
    count, part = len(spec.specializations), spec.part
    if part.graph.keeps_state:
        return (["prefill"] * part.prefills + ["decode", "check"] * part.decodes)[:count]
    return [f"variant{number}" for number in range(count)]


def _stages(graph: ir.Graph) -> list[Sequence[ir.Value]]:
    """Return the outputs of each stage: of the embedding, of each layer, and of all that follows them."""
    calls = list(layer_calls(graph).values())
    embedded = [[value] for call in calls[:1] if (value := call.inputs[0]) and value.producer()]
    results = [value for value in graph.outputs if not str(value.name).endswith(RETAINED)]
    return [*embedded, *(call.outputs for call in calls), results]


def _sources(values: Iterable[ir.Value], given: Collection[ir.Value]) -> set[ir.Value]:
    """Return the inputs, the weights and the `given` values from which these values are computed."""
    seen, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if value not in given and (node := value.producer()):
                pending += filter(None, node.inputs)
    return {value for value in seen if value in given or not value.producer()}


def _spans(graph: ir.Graph, binary_bytes: int) -> list[range]:
    """Return the stages of each binary. A stage with more weights than a binary holds gets one to itself."""
    stages, spans, held = _stages(graph), [range(0)], set[ir.Value]()
    for number, outputs in enumerate(stages):
        own = _sources(outputs, {value for earlier in stages[:number] for value in earlier})
        size = sum(value.const_value.nbytes for value in held | own if value.const_value is not None)
        if spans[-1] and size > binary_bytes:
            spans, held = [*spans, range(number, number)], set()
        spans[-1], held = range(spans[-1].start, number + 1), held | own
    return spans


def _cut(
    model: ir.Model, symbols: dict[str, int], pieces: dict[str, tuple[range, int]], states: Collection[str]
) -> dict[str, ir.Model]:
    """Return one variant's pieces. Each is described by its stages and the number of logits that it gives."""
    cut: dict[str, ir.Model] = {}
    wanted: set[str] = set()
    for name, (span, num_logits) in reversed(pieces.items()):
        cut[name] = piece = model.clone()
        _fix_shapes(piece, symbols, num_logits)
        wanted |= _keep_stages(piece.graph, span, wanted)
        _narrow_states(piece.graph, states)
    passed: _Types = {}
    for name in pieces:
        graph = cut[name].graph
        _give_types(graph.inputs, passed)
        if any(value.shape is None for value in graph.outputs):
            passed |= _output_types(cut[name])
            _give_types(graph.outputs, passed)
    return cut


def _fix_shapes(model: ir.Model, symbols: dict[str, int], num_logits: int) -> None:
    graph, lengths = model.graph, symbols | {"kept_tokens": num_logits}
    if (count := graph.initializers.get(NUM_LOGITS)) is not None:
        graph.inputs.remove(count)
        count.const_value = ir.tensor(np.array(num_logits, np.int64), name=NUM_LOGITS)
    for port in (*graph.inputs, *graph.outputs):
        assert port.shape is not None
        port.shape = ir.Shape([dim if isinstance(dim, int) else lengths[str(dim)] for dim in port.shape])


def _in_one_form(model: ir.Model, is_step: bool) -> ir.Model:
    """Return a copy with one of each recurrence's forms. The compiler would compute both, and then choose."""

    def one_form(op: GraphBuilder, node: ir.Node) -> ir.Value | None:
        return op.Identity(node.inputs[1 if is_step else 2]) if node.doc_string == SHORT_OR_LONG else None

    copy = model.clone()
    for function in copy.functions.values():
        rewrite(function.graph, one_form)
    return copy


def _keep_stages(graph: ir.Graph, span: range, wanted: Collection[str]) -> set[str]:
    """Cut the graph down to these stages, which also give what is `wanted`. Return what they need in turn."""
    stages = _stages(graph)
    own = [value for number in span for value in stages[number]]
    outputs = [value for value in own if value.is_graph_output() or value.name in wanted]
    earlier = [value for stage in stages[: span.start] for value in stage]
    sources = _sources(outputs, set(earlier))
    graph.outputs[:] = sorted(outputs, key=lambda value: str(value.name).endswith(RETAINED))
    graph.inputs[:] = [value for value in graph.inputs if value in sources]
    for value in filter(sources.__contains__, earlier):
        graph.inputs.append(port := ir.val(value.name))
        value.replace_all_uses_with(port)
    prune(graph)
    for name in [name for name, value in graph.initializers.items() if value not in sources]:
        del graph.initializers[name]
    return {str(value.name) for value in earlier if value in sources}


def _narrow_states(graph: ir.Graph, states: Collection[str]) -> None:
    """Make the ports of state fp16, which is all that the NPU computes of it, so that a run moves half."""
    half, before, after = ir.DataType.FLOAT16, GraphBuilder("state_in/"), GraphBuilder("state_out/")
    for port in (value for value in graph.inputs if value.name in states):
        readers, wide, port.type = list(port.uses()), before.to_float(port), ir.TensorType(half)
        for reader, position in readers:
            reader.replace_input_with(position, wide)
    for index, wide in enumerate(graph.outputs):
        if str(wide.name).removesuffix(RETAINED) in states:
            graph.outputs[index] = port = after.Cast(wide, to=half)
            port.name, wide.name = wide.name, port.name
            port.type, port.shape = ir.TensorType(half), wide.shape
    graph.insert_before(graph[0], before.nodes)
    graph.extend(after.nodes)


def _output_types(piece: ir.Model) -> _Types:
    """Have ONNX Runtime work out the outputs' shapes. It gets the weights as inputs, and so reads none."""
    model = piece.clone()
    for name, value in list(model.graph.initializers.items()):
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            del model.graph.initializers[name]
            value.const_value, value.dtype, value.shape = None, tensor.dtype, tensor.shape
            model.graph.inputs.append(value)
    settings = ort.SessionOptions()
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    settings.log_severity_level, settings.intra_op_num_threads = _FATAL_ONLY, 1
    outputs = ort.InferenceSession(serialised(model), settings, ["CPUExecutionProvider"]).get_outputs()
    return {port.name: (ir.DataType[port.type[len("tensor(") : -1].upper()], port.shape) for port in outputs}


def _give_types(ports: Iterable[ir.Value], types: _Types) -> None:
    for port in ports:
        if port.shape is None:
            port.dtype, shape = types[str(port.name)]
            port.shape = ir.Shape(shape)
