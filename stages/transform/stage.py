"""Traces a model on the meta device into a graph of kernel ops."""

import pkgutil
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from stages.errors import UnsupportedError
from stages.lib.ir.builder import OPSET
from stages.lib.ir.weight_spec import HEAD_GRAPH_FILE, KERNEL_GRAPH_FILE, KERNELS, WeightSpec, WeightSpecs
from stages.lib.models.architecture import empty_model, read_config
from stages.lib.models.portable_math import PortableMath
from stages.lib.parts import Graph
from stages.lib.tracing import patches
from stages.lib.tracing.markers import choose_markers
from stages.lib.tracing.trace_graph import OWN_ATTENTION, UntraceableError, weight_spec_of
from stages.lib.tracing.tracer import Tracer
from stages.lib.tracing.wrapper import Wrapper
from stages.lib.uses import find_use
from stages.progress import Progress
from stages.transform.layers import DecoderLayer, LayerStack, describe_layers
from stages.transform.options import TransformOptions
from stages.transform.passes import simplify
from stages.transform.statefulness import check_positions, check_state, check_stateless

_OPSETS = {"": OPSET, KERNELS: 1}


def run(out: Path, options: TransformOptions, progress: Progress, *, model: Path) -> None:
    """Write the kernel graph, and the list of the weights that it needs."""
    config, model_class = read_config(model), find_use(options.use).model_class
    graphs = {KERNEL_GRAPH_FILE: options.graph}
    if options.graph.draft_head:
        graphs[HEAD_GRAPH_FILE] = options.graph.draft_head
    with progress.task(f"Tracing {config.model_type}", 2 * len(graphs)) as advance:
        try:
            # Outside inference mode, torch decomposes `linear` and the like before the tracer sees them.
            with torch.inference_mode(), PortableMath():
                traces = {
                    name: _checked_trace(empty_model(config, model_class), graph, advance)
                    for name, graph in graphs.items()
                }
        except UnsupportedError:
            raise
        except Exception as error:
            raise UnsupportedError(
                f"Model type {config.model_type!r} cannot be built: {_cause(error)}. "
                "See docs/reference/models.md for the types that build."
            ) from error
    for name, trace in traces.items():
        (out / name).write_bytes(_serialise(trace))
    own, *others = (dict.fromkeys(_weight_specs(trace)) for trace in traces.values())
    further, head = (spec for each in others for spec in each if spec not in own), traces.get(HEAD_GRAPH_FILE)
    WeightSpecs(tuple(own), tuple(further), _output_matrix(head.graph) if head else None).write(out)


def _output_matrix(graph: ir.Graph) -> WeightSpec | None:
    *_, product = (node for node in graph if node.op_type == "Linear")
    return weight_spec_of(product.inputs[1])


def _checked_trace(network: Any, graph: Graph, advance: Callable[[int], None]) -> ir.Model:
    """Trace at two sets of markers: a length that was frozen into a constant shows as a difference."""
    patches.install(network)
    if graph.keeps_state:
        check_positions(network)
    wrapper: Wrapper = pkgutil.resolve_name(graph.wrapper)(network, **graph.arguments)
    layers = describe_layers(network, wrapper.layers())
    context = getattr(network.config.get_text_config(), "max_position_embeddings", None) or 0
    traces = []
    for markers in choose_markers(network, context):
        traces.append(_trace(wrapper, layers, graph, markers))
        advance(1)
    if _serialise(traces[0]) != _serialise(traces[1]):
        raise UntraceableError("its arithmetic depends on the length of the input")
    return traces[0]


def _trace(wrapper: Wrapper, layers: list[DecoderLayer], graph: Graph, markers: Sequence[int]) -> ir.Model:
    names = {marker: name for marker, name in zip(markers, wrapper.dimensions, strict=False) if name}
    tracer = Tracer(wrapper.model, names, is_chunked=graph.keeps_state, is_packed=graph.packs_texts)
    stack = LayerStack(tracer, layers)
    with patches.standing_in(wrapper.model), tracer:
        results = wrapper.trace(tracer)
    traced = tracer.graph
    outputs = []
    for name, tensor in results.items():
        value = traced.get(tensor)
        outputs.append(traced.op.Identity(value))
        outputs[-1].name, outputs[-1].type, outputs[-1].shape = name, value.type, value.shape
    main = traced.op.graph(traced.inputs, outputs, graph.name)
    for body in (main, *stack.graphs):
        body.opset_imports.update(_OPSETS)
        simplify(body)
    wrapper.name_dimensions(main)
    _check_ports(main, graph)
    (check_state if graph.keeps_state else check_stateless)(main, stack.graphs)
    kinds = [ir.Function(KERNELS, str(body.name), graph=body, attributes=()) for body in stack.graphs]
    return ir.Model(main, ir_version=10, functions=kinds)


def _check_ports(main: ir.Graph, graph: Graph) -> None:
    traced = {str(port.name) for port in (*main.inputs, *main.outputs)} - {*graph.optional_ports}
    if traced != (declared := {*graph.inputs, *graph.outputs}):
        raise UnsupportedError(
            f"{graph.wrapper} gives the ports {sorted(traced)}, but its Graph declares {sorted(declared)}. "
            "Make them agree."
        )


def _serialise(graph: ir.Model) -> bytes:
    return ir.to_proto(graph).SerializeToString(deterministic=True)


def _weight_specs(model: ir.Model) -> Iterator[WeightSpec]:
    def weights(graph: Any) -> list[WeightSpec]:
        return [spec for node in graph if (spec := weight_spec_of(node.outputs[0]))]

    kinds = {function.name: weights(function) for function in model.functions.values()}
    yield from weights(model.graph)
    for node in model.graph:
        if node.op_type == "Layer":
            prefix = node.attributes["prefix"].as_string()
            yield from (spec.within(prefix) for spec in kinds[node.attributes["kind"].as_string()])


def _cause(error: Exception) -> str:
    """Return why tracing failed, as a clause that names the function of transformers' code where it can."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "modeling_" in frame.filename]
    where = f" (in {Path(frames[-1].filename).name}, {frames[-1].name})" if frames else ""
    if isinstance(error, UntraceableError):
        return f"{error}{where}"
    if "Causal" in str(error):
        return f"{OWN_ATTENTION}{where}"
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"tracing it raised {type(error).__name__}: {first_line}{where}"
