"""The export stage: lower the kernel graph for a target, and stream the weights into files beside it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir

from stages.export.options import ExportOptions
from stages.lib.ir.interface import GRAPH_FILE, Interface
from stages.lib.ir.lowering import lower, serialised
from stages.lib.ir.ports import describe
from stages.lib.ir.program_spec import ProgramNotes
from stages.lib.ir.relowering import keep_kernel_graph
from stages.lib.ir.scheme_choice import SchemeChooser, copy_for_drafts
from stages.lib.ir.scope import GraphOptions
from stages.lib.ir.weight_source import WeightSource
from stages.lib.ir.weight_spec import HEAD_GRAPH_FILE, KERNEL_GRAPH_FILE, WeightSpecs
from stages.lib.ir.weights import Weight
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.checkpoints.parameters import Parameters
from stages.lib.quantize.blocks import Blocks
from stages.lib.quantize.precision import QUANTISED_ROLES, Precision
from stages.lib.quantize.schemes import FP32
from stages.lib.targets import find_target
from stages.progress import Progress


def run(
    out: Path,
    options: ExportOptions,
    progress: Progress,
    *,
    graph: Path,
    model: Path,
    checkpoint: Checkpoint,
    overrides: Path | None = None,
) -> dict[str, str]:
    """Write the export, and return the digests of its data files.

    `overrides` is the output of a stage that chooses schemes or packs weights: see `WeightOverrides`.
    """
    source = WeightSource(Parameters(model, checkpoint, progress), overrides)
    dialect = find_target(options.target).dialect()
    chooser = SchemeChooser(options.precision, source, dialect.holds, dialect.floats)
    kernels = graph / KERNEL_GRAPH_FILE
    lowered, data = lower(ir.load(kernels), dialect, GraphOptions(chooser.choose, options.slots))
    (out / GRAPH_FILE).write_bytes(serialised(lowered))
    keep_kernel_graph(out, ir.load(kernels))
    head = None
    if (head_kernels := graph / HEAD_GRAPH_FILE).is_file():
        # This only places the head's weights beside those that it shares. The target lowers it again.
        ports = lower(ir.load(head_kernels), dialect, GraphOptions(chooser.choose, options.slots), data)[
            0
        ].graph
        if (spec := WeightSpecs.read(graph).draft_output) and (
            copy := copy_for_drafts(chooser.choose([spec]))
        ):
            data.place(Weight(spec, copy, for_drafts=True))
        head = Interface(tuple(map(describe, ports.inputs)), tuple(map(describe, ports.outputs)), None, 0, 0)
        keep_kernel_graph(out, ir.load(head_kernels), HEAD_GRAPH_FILE)
    Interface(
        inputs=tuple(map(describe, lowered.graph.inputs)),
        outputs=tuple(map(describe, lowered.graph.outputs)),
        vision=options.vision,
        original_context=options.original_context,
        weights=sum(math.prod(weight.shape) for weight in data.weights),
        matmul_weights=sum(math.prod(weight.shape) for weight in data.weights if weight.transposed),
        draft_head=head,
    ).write(out)
    data.table().write(out)
    _note_what_is_left_wide(data.weights, options.precision, source, progress)
    if notes := _quantised_notes(data.weights, chooser):
        ProgramNotes(notes).write(out)
    return data.write(out, source, progress)


def _note_what_is_left_wide(
    weights: Iterable[Weight], precision: Precision, source: WeightSource, progress: Progress
) -> None:
    wide = [
        weight
        for weight in weights
        if weight.scheme == FP32
        and precision.bits(weight.spec.role) < 16
        and not source.demanded(weight.spec)
    ]
    if wide:
        progress.note(
            f"Warning: at precision={precision}, {len(wide)} matrices stay in float32 because no block of "
            f"this target divides their rows. One is {wide[0].name}, with rows of {wide[0].spec.shape[-1]}."
        )


def _quantised_notes(weights: Iterable[Weight], chooser: SchemeChooser) -> tuple[str, ...]:
    """Return a sentence for each fate of the checkpoint's quantised weights, or none if it has none."""
    counts: Counter[tuple[str, str]] = Counter()
    schemes: dict[tuple[str, str], set[str]] = defaultdict(set)
    for weight in weights:
        is_quantised = any(
            piece.is_quantised for piece in map(chooser.source.parameters.piece, weight.spec.parameters)
        )
        if is_quantised or isinstance(weight.scheme, Blocks):
            fate = _fate(weight, chooser) if is_quantised else ("", "")
            counts[fate] += math.prod(weight.shape)
            schemes[fate].add(
                str(weight.scheme) if isinstance(weight.scheme, Blocks) else weight.scheme.dtype
            )
    dense = counts.pop(("", ""), 0)
    notes = [
        f"Of the checkpoint's quantised weights, {_share(count, counts.total())} were {what}, as "
        f"{' or '.join(sorted(schemes[what, advice]))}.{advice}"
        for (what, advice), count in counts.most_common()
    ]
    if notes and dense:
        notes.append(f"Another {dense:,} weights are dense in the checkpoint, and were rounded once.")
    return tuple(notes)


def _fate(weight: Weight, chooser: SchemeChooser) -> tuple[str, str]:
    """Return what was done with a quantised weight, and any advice on how to keep more of it."""
    spec, packed = weight.spec, chooser.source.packed_as(weight.spec)
    if packed == weight.scheme and not chooser.source.is_packed_by_stage(spec):
        return "passed through with no second rounding", ""
    advice = ""
    if packed and spec.role in QUANTISED_ROLES and chooser.fits([spec], packed):
        is_allowed = chooser.precision.quantises and packed.bits <= chooser.precision.bits(spec.role)
        advice = "" if is_allowed else f" precision=int{packed.bits} would pass them through."
    if isinstance(weight.scheme, Blocks):
        return "rounded again", advice or " A wider precision loses less of them."
    return "dequantised", advice


def _share(count: int, total: int) -> str:
    return f"all {total:,}" if count == total else f"{count:,} of {total:,}"
