"""The second step of calibration chooses each weight's scheme and rounds it, for export to copy."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from stages.calibrate.feedback import Feedback
from stages.calibrate.findings import FEEDBACK_DATA, WeightFinding, WeightFindings
from stages.calibrate.options import CalibrateOptions
from stages.calibrate.report import CalibrationReport
from stages.calibrate.rounding import round_matrices
from stages.calibrate.schemes import choose_schemes
from stages.lib.ir.data_file import most_bytes
from stages.lib.ir.scheme_choice import SchemeChooser
from stages.lib.ir.weight_source import OVERRIDES_DATA, WeightOverrides, WeightSource
from stages.lib.ir.weight_spec import WeightSpec, WeightSpecs
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.checkpoints.parameters import Parameters
from stages.lib.models.checkpoints.pieces import Packed
from stages.lib.models.checkpoints.stored import Stored
from stages.lib.quantize.blocks import Blocks, Parts
from stages.lib.targets import find_target
from stages.lib.thread_pools import considerate_threads
from stages.progress import Advance, Progress

_BATCH_ELEMENTS = 1 << 23


@considerate_threads()
def run(
    out: Path,
    options: CalibrateOptions,
    progress: Progress,
    *,
    survey: Path,
    graphs: Mapping[str, Path],
    model: Path,
    checkpoint: Checkpoint,
) -> None:
    """Write the rounded weights as `WeightOverrides`, and a report."""
    findings, source = WeightFindings.read(survey), WeightSource(Parameters(model, checkpoint, progress))
    dialect = find_target(options.target).dialect()
    plain = SchemeChooser(options.precision, source, dialect.holds, dialect.floats)
    specs = {part: WeightSpecs.read(graph).weights for part, graph in graphs.items()}
    calibrated = specs.pop(options.graph)
    tower_bytes = sum(most_bytes(spec.shape, plain.floats) for others in specs.values() for spec in others)
    own = WeightSpecs.read(graphs[options.graph])
    head_bytes = sum(most_bytes(spec.shape, plain.choose([spec])) for spec in own.draft_head)
    schemes = choose_schemes(
        findings.weights, calibrated, plain, tower_bytes + head_bytes, options.max_bytes, own.draft_output
    )
    overrides, total = WeightOverrides(), sum(math.prod(finding.spec.shape) for finding in schemes)
    with (out / OVERRIDES_DATA).open("wb") as file, progress.task("Rounding weights", total) as advance:
        for finding, scheme in schemes.items():
            if isinstance(scheme, Blocks):
                pieces = _rounded(finding, scheme, source, survey / FEEDBACK_DATA, advance)
                overrides.packed.update(_write(file, finding.spec, scheme, pieces, source.parameters))
            else:
                overrides.schemes.update(dict.fromkeys(finding.spec.parameters, scheme))
                advance(math.prod(finding.spec.shape))
    overrides.write(out)
    CalibrationReport.of(findings, schemes).write(out)


def _rounded(
    finding: WeightFinding, blocks: Blocks, source: WeightSource, data: Path, advance: Advance
) -> Iterator[Parts]:
    """Yield a weight's stored form, a few rows or experts at a time."""
    spec, width = finding.spec, finding.spec.shape[-1]

    def feedback(offset: int | None) -> Feedback:
        return Feedback.none(width) if offset is None else Feedback.read(data, offset, width)

    is_stack, rows = len(spec.shape) == 3, range(spec.shape[0])
    step = max(1, _BATCH_ELEMENTS // (max(spec.shape[1:]) * width if is_stack else width))
    shared = [] if is_stack else [feedback(finding.feedback[0])]
    for some in (rows[start : start + step] for start in range(0, len(rows), step)):
        values = torch.from_numpy(source.read(spec, some))
        own = shared or [feedback(finding.feedback[expert]) for expert in some]
        yield round_matrices(values if is_stack else values[None], own, blocks)
        advance(values.numel())


def _write(
    file: BinaryIO, spec: WeightSpec, blocks: Blocks, pieces: Iterator[Parts], parameters: Parameters
) -> Iterator[tuple[str, Packed]]:
    """Write a weight's values and then its scales, and yield where the rows of each of its parameters lie."""
    values_at, scales = file.tell(), []
    for values, own_scales in pieces:
        file.write(np.ascontiguousarray(values).data)
        scales.append(own_scales.tobytes())
    scales_at = file.tell()
    file.writelines(scales)
    for name in spec.parameters:
        rows = parameters.piece(name).shape[0] if len(spec.parameters) > 1 else spec.shape[0]
        (_, values_shape), (dtype, scales_shape) = blocks.layout((rows, *spec.shape[1:])).values()
        values_piece = Stored(OVERRIDES_DATA, values_at, "U8", values_shape)
        yield name, Packed(blocks, values_piece, Stored(OVERRIDES_DATA, scales_at, "F16", scales_shape))
        values_at += math.prod(values_shape)
        scales_at += math.prod(scales_shape) * dtype.itemsize
