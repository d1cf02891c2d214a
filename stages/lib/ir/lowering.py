"""Lowers a graph of kernel ops to a target's ONNX, with one function for each kind of layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx
import onnx_ir as ir

from stages.errors import StageError
from stages.lib.ir.builder import GraphBuilder, attributes, constant
from stages.lib.ir.data_file import DataFile
from stages.lib.ir.kernel_ops import dialect_faults, node_fault
from stages.lib.ir.layers import LAYERS, name_call
from stages.lib.ir.patterns import prune
from stages.lib.ir.ports import contract_ports
from stages.lib.ir.scope import Dialect, GraphOptions, LayerCall, LayerScope, MainScope, Scope
from stages.lib.ir.weight_spec import KERNELS, WeightSpec

_AXES_AS_INPUT = 18
_STRUCTURE = ("Weight", "Layer")
"""The nodes that lowering handles itself, the same way for every dialect."""


def lower(
    source: ir.Model, dialect: Dialect, options: GraphOptions, data: DataFile | None = None
) -> tuple[ir.Model, DataFile]:
    """Return the target's graph, and the plan of the data file that holds its weights.

    Weights that `data` has already placed stay where they are.
    """
    if faults := list(dialect_faults(dialect.kernels, has_fusions=bool(dialect.fusions))):
        raise StageError(f"The target's dialect breaks the kernel ops' schema. {' '.join(faults)}")
    _check_nodes(source)
    options = replace(options, state_access=dialect.state_access)
    return _Lowering(source, dialect, MainScope(options, source.graph.inputs, data or DataFile())).run()


def serialised(model: ir.Model) -> bytes:
    """Return the bytes of the model's file, which are the same in every run."""
    data: bytes = ir.to_proto(model).SerializeToString(deterministic=True)
    return data


def _check_nodes(source: ir.Model) -> None:
    for body in (source.graph, *source.functions.values()):
        for node in body:
            if node.domain == KERNELS and node.op_type not in _STRUCTURE and (fault := node_fault(node)):
                raise StageError(f"The traced graph breaks the kernel ops' schema. {fault}")


@dataclass(frozen=True)
class _Kind:
    """Holds one kind of layer, lowered once into a function that all such layers call."""

    function: ir.Function
    scope: LayerScope
    used: list[int]
    """The indices of the layer's own inputs that its function takes."""


class _Lowering:
    def __init__(self, source: ir.Model, dialect: Dialect, main: MainScope) -> None:
        self._source, self._dialect, self._main = source, dialect, main
        self._kinds: dict[str, list[_Kind]] = {}
        """Layers of one kind get a function for each set of schemes that their weights have."""
        self._retained: dict[str, ir.Value] = {}

    def run(self) -> tuple[ir.Model, DataFile]:
        main, source = self._main, self._source.graph
        results = self._replay(source, main, list(main.inputs.values()))
        inputs, outputs = contract_ports(
            main, list(zip(source.outputs, results, strict=True)), self._retained
        )
        graph = main.graph(inputs, outputs, str(source.name))
        prune(graph)
        for value in main.initializers.values():
            graph.register_initializer(value)
        functions = [kind.function for variants in self._kinds.values() for kind in variants]
        bodies = [graph, *(function.graph for function in functions)]
        called = {node.op_identifier() for body in bodies for node in body.all_nodes()}
        custom = [function for make in self._dialect.functions if (function := make()).identifier() in called]
        opset = self._dialect.opset
        for body in (*bodies, *(function.graph for function in custom)):
            _move_axes_to_inputs(body, opset)
            used = called if body is graph else {node.op_identifier() for node in body.all_nodes()}
            domains = {"", *(domain for domain, _, _ in used)}
            body.opset_imports.update({domain: 1 if domain else opset for domain in sorted(domains)})
        # The oldest that will do, for the sake of other parsers.
        version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
        model = ir.Model(graph, ir_version=version, producer_name="pipeline", functions=custom + functions)
        return model, main.data

    def _replay(self, graph: ir.Graph, scope: Scope, inputs: Sequence[ir.Value | None]) -> list[Any]:
        """Write the graph again into `scope`. A weight stays a spec until a lowering stores it."""
        new: dict[ir.Value | None, Any] = {None: None, **dict(zip(graph.inputs, inputs, strict=True))}
        for node in graph:
            results = self._node(node, scope, [new[value] for value in node.inputs])
            new.update(zip(node.outputs, results if isinstance(results, tuple) else [results], strict=True))
        return [new[value] for value in graph.outputs]

    def _node(self, node: ir.Node, scope: Scope, inputs: list[Any]) -> Any:
        if node.op_type == "Constant":
            return scope.value(constant(node.outputs[0]))
        settings = attributes(node)
        if node.domain != KERNELS:
            if rewrite := self._dialect.rewrites.get(node.op_type):
                return rewrite(scope, *inputs, outputs=len(node.outputs), **settings)
            return scope.emit(node.op_type, *inputs, domain="", outputs=len(node.outputs), **node.attributes)
        if node.op_type == "Weight":
            return WeightSpec.parse(settings["spec"])
        if node.op_type == "Layer":
            return self._call(settings["kind"], LayerCall(settings["index"], settings["prefix"]), inputs)
        return self._dialect.kernels[node.op_type](scope, *inputs, **settings)

    def _call(self, name: str, layer: LayerCall, inputs: list[Any]) -> tuple[ir.Value, ...]:
        main, variants = self._main, self._kinds.setdefault(name, [])
        if (kind := next((kind for kind in variants if kind.scope.suits(layer)), None)) is None:
            variants.append(kind := self._lower_kind(name, len(variants), layer))
        supplied = [value for supply, _ in kind.scope.arguments.values() for value in supply(main, layer)]
        own = [inputs[index] for index in kind.used]
        results = main.emit(
            kind.function.name, *own, *supplied, domain=LAYERS, outputs=len(kind.function.outputs)
        )
        name_call(main.nodes[-1], layer.index)
        count = len(results) - len(kind.scope.retained)
        for state, value in zip(kind.scope.retained, results[count:], strict=True):
            self._retained[f"{state}.{layer.index}"] = value
        return results[:count]

    def _lower_kind(self, kind: str, variant: int, layer: LayerCall) -> _Kind:
        graph = self._source.functions[KERNELS, kind, ""].graph
        name = f"{kind}_variant{variant}" if variant else kind
        for fuse in () if variant else self._dialect.fusions:
            fuse(graph)
        scope = LayerScope(self._main, layer, name)
        inputs = [
            scope.input("input") if value.uses() or value.is_graph_output() else None
            for value in graph.inputs
        ]
        outputs: list[ir.Value] = []
        for result in self._replay(graph, scope, inputs):
            outputs.append(result if result.producer() and result not in outputs else scope.Identity(result))
        own = {index: value for index, value in enumerate(inputs) if value is not None}
        arguments = [value for _, values in scope.arguments.values() for value in values]
        body = scope.graph([*own.values(), *arguments], [*outputs, *scope.retained.values()], name)
        prune(body)
        return _Kind(ir.Function(LAYERS, name, graph=body, attributes=()), scope, list(own))


def _move_axes_to_inputs(body: ir.Graph, opset: int) -> None:
    """Adapt reductions to a later opset. Lowerings write opset 17, and only reductions changed since."""
    for node in list(body.all_nodes()) if opset >= _AXES_AS_INPUT else ():
        if node.op_type.startswith("Reduce") and "axes" in node.attributes and node.graph is not None:
            op = GraphBuilder(f"{node.name}/")
            node.resize_inputs(2)
            node.replace_input_with(1, op.value(node.attributes.pop("axes").as_ints()))
            node.graph.insert_before(node, op.nodes)
