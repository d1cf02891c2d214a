"""Edits a program's graph so that the host computes as a device is documented to.

The result of each node is rounded to fp16 or bf16, the weights of products to MXFP6, and what is written to
the cache to MXINT8. Within a node the host still computes in float32. The compiler may fuse nodes, and its
choice of MX blocks is not documented, so what comes out is an estimate.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self, cast

import numpy as np
import onnx_ir as ir
import yaml

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.interface import RETAINED
from stages.lib.ir.layers import LAYERS
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.quantize.microscaling import BLOCK, round_to_mxfp6
from stages.lib.quantize.precision import Precision
from stages.lib.targets.ai100.compiler.inputs import CUSTOM_IO, narrow_ports
from stages.lib.targets.ai100.compiler.node_precision import read_fp32_nodes
from stages.lib.targets.ai100.precision.bfloat16 import float32_nodes
from stages.lib.targets.ai100.precision.values import Edit, Values, edit_input, node_name, only_moves

_INT8_MAX, _INT8_FRACTION_BITS = 127.0, 6
_LEAST_FP16 = 2.0**-24
_LOG_SLACK = 1e-4
"""This keeps the logarithm of a power of two from falling short. That of any fp16 below is 7e-4 less."""
_SLAB_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Arithmetic:
    """Says how a device computes one program."""

    mxfp6: bool
    fp32_nodes: Collection[str]
    ports: Mapping[str, str]
    """The precision of each input and output that is not float32."""
    halves: ir.DataType = ir.DataType.FLOAT16
    """The type that it computes in."""

    @classmethod
    def read(cls, prepared: Path) -> Self:
        """Return what the files that the compiler reads ask of it."""
        listed = yaml.safe_load((prepared / CUSTOM_IO).read_bytes()) or []
        spec = ProgramSpec.read(prepared)
        ports = dict.fromkeys(narrow_ports(spec), spec.precision.halves)
        return cls(
            mxfp6=spec.precision == Precision.MXFP6,
            fp32_nodes=frozenset(read_fp32_nodes(prepared)),
            ports=ports | {item["IOName"]: item["Precision"] for item in listed},
            halves=ir.DataType[spec.precision.halves.upper()],
        )


def simulate(model: ir.Model, arithmetic: Arithmetic, export: Path) -> dict[str, np.ndarray]:
    """Edit the model, and return the arrays that must replace some of the weights that lie in `export`."""
    values = Values(model)
    weights = _mxfp6_weights(values, export) if arithmetic.mxfp6 else {}
    writes = _mxint8_writes(values, arithmetic.ports)
    kept = {node for graph in values.graphs for node in graph if node_name(node) in arithmetic.fp32_nodes}
    if arithmetic.halves == ir.DataType.BFLOAT16:
        kept |= float32_nodes(values)
    op = GraphBuilder("simulated/")
    for graph in values.graphs:
        _round_nodes(op, graph, values, arithmetic, kept)
    for node, width in writes.items():
        edit_input(op, node, len(node.inputs) - 1, partial(to_mxint8, width=width))
    # A port keeps its own precision, even if the node that writes it is kept in fp32.
    for port in list(model.graph.outputs) if kept else ():
        if arithmetic.ports.get(str(port.name)) in ("float16", "bfloat16"):
            _edit_output(op, port, partial(round_to, dtype=arithmetic.halves))
    return weights


def round_to(op: GraphBuilder, x: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Round float32 values to the nearest that the type has. Those beyond its range become infinite."""
    return op.to_float(op.Cast(x, to=dtype))


def to_mxint8(op: GraphBuilder, x: ir.Value, width: int) -> ir.Value:
    """Round fp16 values so that each 32 along the last axis, of this width, are int8 times a power of two."""
    padding = -width % BLOCK
    blocks = op.Reshape(op.Pad(op.Reshape(x, [-1, width]), [0, 0, 0, padding]), [-1, BLOCK])
    peak = op.Max(op.ReduceMax(op.Abs(blocks), axes=[1]), _LEAST_FP16)
    exponent = op.Floor(op.Add(op.Div(op.Log(peak), math.log(2)), _LOG_SLACK))
    step = op.Pow(2.0, op.Sub(exponent, float(_INT8_FRACTION_BITS)))
    rounded = op.Mul(op.Clip(op.Round(op.Div(blocks, step)), -_INT8_MAX, _INT8_MAX), step)
    return op.Reshape(op.cut(op.Reshape(rounded, [-1, width + padding]), 1, 0, width), op.Shape(x))


def _round_nodes(
    op: GraphBuilder, graph: ir.Graph, values: Values, arithmetic: Arithmetic, kept: set[ir.Node]
) -> None:
    """Round the operands and results of each node that is not `kept` in fp32, unless they are narrow."""
    narrowed = partial(round_to, dtype=arithmetic.halves)
    wide = {value for value in graph.inputs if not _arrives_narrow(value, values, arithmetic)}
    wide.update(graph.initializers.values())
    rounded: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        is_constant = node.op_type in ("Constant", "ConstantOfShape")
        if is_constant or node.domain == LAYERS or node in kept:
            wide.update(node.outputs)
            continue
        for index, operand in enumerate(node.inputs if node.op_type != "Shape" else ()):
            if operand in wide and operand in values.floats:
                if operand not in rounded:
                    rounded[operand] = edit_input(op, node, index, narrowed)
                node.replace_input_with(index, rounded[operand])
        for result in node.outputs:
            is_computed = result in values.floats and not only_moves(node)
            if is_computed and not values.is_stored_as(result, arithmetic.halves):
                _edit_output(op, result, narrowed)


def _arrives_narrow(value: ir.Value, values: Values, arithmetic: Arithmetic) -> bool:
    """Return whether an input is a weight or is retained. Those are too large to round again in each run."""
    is_state = all(f"{origin.name}{RETAINED}" in arithmetic.ports for origin in values.origins(value))
    return is_state or values.is_stored_as(value, arithmetic.halves)


def _mxint8_writes(values: Values, ports: Mapping[str, str]) -> dict[ir.Node, int]:
    """Return the nodes that write to an MXINT8 state, each with the length of that state's last axis."""
    writes = {}
    for node in (node for graph in values.graphs for node in graph):
        if node.op_type.startswith("CtxScatter") and node.inputs[0] is not None:
            state = next(values.origins(node.inputs[0]))
            if ports.get(str(state.name)) == "mxint8" and state.shape is not None:
                writes[node] = cast(int, state.shape[-1])
    return writes


def _mxfp6_weights(values: Values, export: Path) -> dict[str, np.ndarray]:
    """Round each weight that is a MatMul's second operand, directly or behind a Gather."""
    products = (node for graph in values.graphs for node in graph if node.op_type == "MatMul")
    operands = (origin for node in products if node.inputs[1] for origin in values.origins(node.inputs[1]))
    tensors = {str(operand.name): operand.const_value for operand in operands}
    return {
        name: _round_matrices(tensor, export)
        for name, tensor in tensors.items()
        if isinstance(tensor, ir.ExternalTensor) and len(tensor.shape) > 1
    }


def _round_matrices(tensor: ir.ExternalTensor, export: Path) -> np.ndarray:
    """Round matrices of [..., in, out] in blocks along `in`, a slab of rows at a time."""
    shape = tensor.shape.numpy()
    weight = np.fromfile(
        export / tensor.location, tensor.dtype.numpy(), tensor.size, offset=tensor.offset or 0
    )
    rows = BLOCK * max(1, _SLAB_ELEMENTS // (BLOCK * shape[-1]))
    for matrix in weight.reshape(-1, *shape[-2:]):
        for slab in np.split(matrix, range(rows, len(matrix), rows)):
            slab[...] = round_to_mxfp6(slab.astype(np.float32))
    return weight.reshape(shape)


def _edit_output(op: GraphBuilder, old: ir.Value, edit: Edit) -> None:
    """Give the edited value to every reader. If it is an output of its graph, it takes over the name."""
    op, node, readers = op.nested(), old.producer(), list(old.uses())
    assert node is not None and node.graph is not None
    new = edit(op, old)
    node.append(op.nodes)
    for reader, index in readers:
        reader.replace_input_with(index, new)
    if old.is_graph_output():
        new.name, old.name, new.type, new.shape = old.name, new.name, old.type, old.shape
        node.graph.outputs[node.graph.outputs.index(old)] = new
