"""Lowers an export's kernel graph again, in the forms of one program, over the weights that it has stored."""

import hashlib
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from stages.errors import StageError
from stages.lib.ir.data_file import DataFile
from stages.lib.ir.forms import Forms
from stages.lib.ir.interface import FINAL_HIDDEN, GRAPH_FILE, HEAD_HIDDEN, Interface, Port
from stages.lib.ir.lowering import lower, serialised
from stages.lib.ir.ports import describe
from stages.lib.ir.scope import Dialect, GraphOptions
from stages.lib.ir.weight_spec import HEAD_GRAPH_FILE
from stages.lib.ir.weight_table import WeightTable

KERNELS_FILE = "kernels.onnx"
_LOWERED_TO = "lowered_to"


def keep_kernel_graph(export: Path, source: ir.Model, name: str = KERNELS_FILE) -> None:
    """Store the kernel graph in the export, with the digest of the graph that was made from it."""
    source.metadata_props[_LOWERED_TO] = _graph_digest(export)
    (export / name).write_bytes(serialised(source))


def lower_again(
    export: Path, dialect: Dialect, forms: Forms, name: str = KERNELS_FILE
) -> tuple[ir.Model, Interface] | None:
    """Return the program's graph and its ports. A model with a draft head also gives what the head reads.

    Return None if a user's stage wrote or edited the export's graph, since lowering would undo that work.
    """
    source = ir.load(export / name) if (export / name).is_file() else None
    if source is None or source.metadata_props[_LOWERED_TO] != _graph_digest(export):
        return None
    table, interface = WeightTable.read(export), Interface.read(export)
    if head := interface.draft_head:
        _give_final_hidden(source.graph, next(port for port in head.inputs if port.name == HEAD_HIDDEN))
    if name == HEAD_GRAPH_FILE:
        interface = replace(interface, vision=None, draft_head=None)
    stored = [each.weight for each in table.weights]
    schemes = {weight.spec: weight.scheme for weight in stored if not weight.for_drafts}
    options = GraphOptions(lambda specs: schemes[specs[0]], "batch_index" in interface.names, forms)
    model, data = lower(source, dialect, options, DataFile(stored))
    if data.table() != table:
        raise StageError(
            f"This program's forms read weights that {export} does not hold. The dialect's lowerings must "
            "ask for the same weights, stored alike, in every form."
        )
    inputs, outputs = (tuple(map(describe, ports)) for ports in (model.graph.inputs, model.graph.outputs))
    return model, replace(interface, inputs=inputs, outputs=outputs)


def _final_hidden(graph: ir.Graph) -> ir.Value | None:
    """Return what the tokens that get logits are picked from. It is the final norm's result."""
    return next(node for node in graph if node.op_type == "LastToken").inputs[0]


def _give_final_hidden(graph: ir.Graph, like: Port) -> None:
    port = ir.val(FINAL_HIDDEN, ir.DataType.FLOAT, like.shape)
    graph.append(ir.node("Identity", [_final_hidden(graph)], outputs=[port], name=FINAL_HIDDEN))
    graph.outputs.append(port)


def _graph_digest(export: Path) -> str:
    return hashlib.sha256((export / GRAPH_FILE).read_bytes()).hexdigest()
