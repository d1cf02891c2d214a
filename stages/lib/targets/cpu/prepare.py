"""Prepares a CPU program, which is a graph in each dialect over one copy of the weights.

No length is fixed in either, so nothing is padded and whoever opens the program may choose its sizes. ONNX
Runtime optimises a graph when it loads it. Its saved form would hold a second copy of the weights, and suit
only the processor that made it.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from stages.lib.ir.forms import Forms
from stages.lib.ir.interface import GRAPH_FILE, RETAINED
from stages.lib.ir.lowering import serialised
from stages.lib.ir.paging import SPANS
from stages.lib.ir.patterns import prune
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.ir.relowering import KERNELS_FILE, lower_again
from stages.lib.ir.weight_spec import HEAD_GRAPH_FILE
from stages.lib.ir.weight_table import WeightTable
from stages.lib.ir.weights import Weight
from stages.lib.targets.cpu import own, stock
from stages.lib.targets.cpu.attaching import AdaptableMatrices
from stages.lib.targets.cpu.caches import narrow_caches
from stages.lib.targets.cpu.library import LAYERED_GRAPH, LAYERED_HEAD, OWN_GRAPH, OWN_HEAD
from stages.lib.targets.cpu.own.adapters import AdapterInputs
from stages.lib.targets.cpu.own.operators import flattened
from stages.lib.targets.cpu.own.states import PaddedRows, Pools
from stages.lib.targets.cpu.own.texts import for_packed_texts

_FIXED = ("grid_width", "num_feature_layers")


def prepare(out: Path, export: Path, spec: ProgramSpec, *, fp16_cache: bool) -> None:
    """Write the plain graph, and ours unless a user's stage has edited the export's."""

    def finished(model: ir.Model) -> bytes:
        sizes = {name: size for name, size in spec.specializations[0].items() if name in _FIXED}
        for port in (*model.graph.inputs, *model.graph.outputs):
            if port.shape is not None:
                port.shape = ir.Shape([sizes.get(str(dim), dim) for dim in port.shape])
        if fp16_cache:
            narrow_caches(model)
        return serialised(model)

    plain, forms = out / spec.graph, Forms(context=spec.context)
    plain.parent.mkdir(exist_ok=True)
    plain.write_bytes(finished(ir.load(plain if spec.context.guesses else export / GRAPH_FILE)))
    adapters = AdapterInputs() if spec.part.graph.keeps_state else None
    if spec.part.graph.packs_texts:
        ours = _lower_packed(export)
    else:
        ours = _lower(export, KERNELS_FILE, forms, adapters, paged=spec.shapes is not None)
    if ours:
        if adapters:
            AdaptableMatrices(tuple(adapters.numbers)).write(out)
        if spec.part.decodes and (head := _lower(export, HEAD_GRAPH_FILE, forms, None, paged=True)):
            # Validation checks the head with the model's own output matrix, which transformers has too.
            copies = [each.weight for each in WeightTable.read(export).weights if each.weight.for_drafts]
            quick = _lower(export, HEAD_GRAPH_FILE, forms, None, paged=True, copies=copies)
            assert quick is not None
            (out / LAYERED_HEAD).write_bytes(finished(head))
            (out / OWN_HEAD).write_bytes(flattened(finished(quick)))
        (out / LAYERED_GRAPH).write_bytes(layered := finished(ours))
        (out / OWN_GRAPH).write_bytes(flattened(layered))
    replace(spec, resizable=True).write(out)


def _lower_packed(export: Path) -> ir.Model | None:
    if (lowered := lower_again(export, for_packed_texts(own.dialect(PaddedRows())), Forms())) is None:
        return None
    for port in lowered[0].graph.outputs:
        assert port.shape is not None
        port.shape = ir.Shape(["texts", *port.shape[1:]])
    return lowered[0]


def _lower(
    export: Path,
    name: str,
    forms: Forms,
    adapters: AdapterInputs | None,
    *,
    paged: bool,
    copies: Sequence[Weight] = (),
) -> ir.Model | None:
    """Lower with our own dialect. If any state is left to other operators, then all of it lies in rows."""
    dialect = own.dialect(Pools() if paged else PaddedRows(), adapters, copies)
    if forms.context.guesses and not paged:  # Our operators keep tokens pending only in a pool.
        recurrent = {op: stock.DIALECT.kernels[op] for op in ("CausalConv", "DeltaRule", "LinearAttention")}
        dialect = replace(dialect, kernels={**dialect.kernels, **recurrent})
    if (lowered := lower_again(export, dialect, forms, name)) is None:
        return None
    model, interface = lowered
    if paged and (interface.states or SPANS not in interface.names):
        return _lower(export, name, forms, adapters, paged=False, copies=copies)
    # The session retains an image's features itself, so no run needs to copy them.
    retained = {port.name + RETAINED for port in interface.inputs if not port.state}
    model.graph.outputs[:] = [port for port in model.graph.outputs if port.name not in retained]
    prune(model.graph)
    return model
