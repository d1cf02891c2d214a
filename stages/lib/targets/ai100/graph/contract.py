"""Checks a graph against the compiler's rules, which names a fault in a second instead of an hour."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path

import onnx

from stages.errors import InputError, StageError
from stages.lib.ir.interface import RETAINED
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.ir.states import STATES
from stages.lib.quantize.precision import Precision
from stages.lib.targets.ai100.graph import operators
from stages.lib.targets.ai100.graph.dataflow import Walk
from stages.lib.targets.ai100.options import Hardware

OPSETS = (17, 18)
MAX_GRAPH_BYTES = 2**31 - 1
FAULTS_SHOWN = 8
_STATE_NAMES = (each.name for state in STATES for each in (state, state.pending, state.length))
STATE = re.compile(rf"({'|'.join(_STATE_NAMES)})\.[0-9]+(_[A-Za-z0-9]+)?")


def check_contract(path: Path, spec: ProgramSpec, hardware: Hardware) -> list[str]:
    """Raise an error that names each node or port that the compiler would reject.

    Return a note on the forms that the compiler should take, but is not known to, if the graph has any.
    """
    if path.stat().st_size > MAX_GRAPH_BYTES:
        raise StageError(f"{path} is over 2 GB, which the compiler cannot parse. Weights belong beside it.")
    model = onnx.load(path, load_external_data=False)
    walk = Walk(model, inlined=not hardware.sub_functions, in_fp16=spec.precision is not Precision.BF16)
    faults = [*_opsets(model), *_ports(model.graph, spec), *_retained(model.graph), *walk.faults]
    if spec.known_forms_only:
        faults += [
            f"{node} uses {form}, which is not known to compile."
            for form, node in walk.unproven.items()
            if form not in operators.ACTIVATIONS
        ]
    if faults:
        more = [f"... and {len(faults) - FAULTS_SHOWN} more."] if len(faults) > FAULTS_SHOWN else []
        heading = "The Cloud AI 100 compiler would not take this graph. It can still be built with hw=cpu."
        raise StageError("\n  ".join([heading, *faults[:FAULTS_SHOWN], *more]))
    for name in hardware.fp32_nodes:
        if name not in walk.outputs:
            nearest = "".join(
                f" Did you mean {each!r}?" for each in difflib.get_close_matches(name, walk.outputs, 1)
            )
            raise InputError(
                f"fp32_nodes has {name!r}, which is no node's first output in {path}.{nearest} "
                "Names change with the graph, and hw.fp32_nodes=auto finds them for you."
            )
    if spec.part.graph.is_tower or not walk.unproven:
        return []
    return [
        f"This model needs {', '.join(sorted(walk.unproven))}. The SDK lists that as supported, but no graph "
        "that is known to compile has it, so look there first if the compiler fails."
    ]


def _opsets(model: onnx.ModelProto) -> Iterator[str]:
    custom = {domain for domain, _ in operators.CUSTOM}
    for opset in model.opset_import:
        if opset.domain in ("", "ai.onnx") and opset.version not in OPSETS:
            yield f"The opset is {opset.version}, and must be {OPSETS[0]} or {OPSETS[1]}."
        if opset.domain in custom and opset.version != 1:
            yield f"The domain {opset.domain} is imported at version {opset.version}, and must be at 1."


def _ports(graph: onnx.GraphProto, spec: ProgramSpec) -> Iterator[str]:
    declared = spec.part.graph
    required = (*declared.inputs, *declared.outputs)
    names = [port.name for port in (*graph.input, *graph.output)]
    for name in required:
        if name not in names:
            yield f"The graph has no input or output {name!r}."
    if graph.output[0].name != declared.outputs[0]:
        yield f"The first output is {graph.output[0].name!r}, and must be {declared.outputs[0]!r}."
    for name in names:
        stem = name.removesuffix(RETAINED)
        if stem not in required + declared.optional_ports and not STATE.fullmatch(stem):
            yield f"The graph has the input or output {name!r}, which the runtime does not know."
    for port in graph.input:
        for dim in _shape(port):
            if isinstance(dim, str) and any(dim not in symbols for symbols in spec.specializations):
                yield f"Input {port.name!r} has the dimension {dim!r}, which no specialization fixes."


def _retained(graph: onnx.GraphProto) -> Iterator[str]:
    """Describe each retained input and output that do not match. On the device they share one buffer."""
    inputs = {port.name: port for port in graph.input}
    outputs = {
        port.name.removesuffix(RETAINED): port for port in graph.output if port.name.endswith(RETAINED)
    }
    for name in inputs:
        if STATE.fullmatch(name) and name not in outputs:
            yield f"Input {name!r} has no output {name + RETAINED!r}."
    for name, port in outputs.items():
        if name not in inputs:
            yield f"Output {port.name!r} has no input {name!r}."
        elif _type(port) != _type(inputs[name]):
            yield f"Output {port.name!r} is {_type(port)}, but its input is {_type(inputs[name])}."


def _shape(port: onnx.ValueInfoProto) -> list[int | str]:
    dims = port.type.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in dims]


def _type(port: onnx.ValueInfoProto) -> str:
    return f"{onnx.TensorProto.DataType.Name(port.type.tensor_type.elem_type).lower()} {_shape(port)}"
