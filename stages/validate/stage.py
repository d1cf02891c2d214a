"""The validate stage answers two questions apart: is the program right, and what did the precision cost?"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from stages.errors import ValidationError
from stages.lib.models.facts import ModelFacts
from stages.lib.probes.outputs import ORIGINAL, ByProbe, ReferenceIndex, load_arrays
from stages.lib.runtime.bundle import Part
from stages.lib.targets.inspection import WHOLE, Segment, by_layer
from stages.lib.targets.protocol import NarrowFloats
from stages.progress import Progress
from stages.validate.correctness import Correctness
from stages.validate.cost import measure, shipped_logits
from stages.validate.coverage import coverage
from stages.validate.harness import Harness
from stages.validate.measures import TOLERANCE
from stages.validate.options import ValidateOptions
from stages.validate.report import ValidationReport, finite


def run(
    out: Path,
    options: ValidateOptions,
    progress: Progress,
    *,
    model: Path,
    reference: Path,
    programs: Mapping[str, Path],
) -> None:
    """Write the report into `out`, or raise a `ValidationError` that carries it."""
    facts, index = ModelFacts.read(model), ReferenceIndex.read(reference)
    harness = Harness({name: Part.at(folder) for name, folder in programs.items()}, reference, options)
    segments = by_layer(facts.layers) if index.layerwise else [WHOLE]
    narrow = options.narrow_floats
    found = Correctness(harness, reference, watch_peaks=narrow is not None)
    with progress.task("Comparing the program with transformers", len(segments)) as advance:
        found.check(segments, advance)

    crossed = coverage(harness, facts, index)
    if narrow:
        crossed[f"the card's own {narrow.name} arithmetic and compiler"] = options.card is not None
    report = _judge_correctness(found, harness, crossed, facts, index, options)

    simulate = narrow is not None and not options.card
    logits = _as_shipped(harness, found, [WHOLE] if options.card else segments, options, progress, simulate)
    report = replace(report, runner=harness.runner, kl_is_estimate=simulate)
    _judge_cost(report, harness, logits, load_arrays(reference, ORIGINAL), narrow).write(out)


def _as_shipped(
    harness: Harness,
    found: Correctness,
    segments: Sequence[Segment],
    options: ValidateOptions,
    progress: Progress,
    simulate: bool,
) -> ByProbe:
    """Return the shipped program's logits, from the first run if that did the same arithmetic."""
    if (
        segments == [WHOLE]
        and harness.computes_as_shipped
        and not (options.card or simulate or found.near_ties)
    ):
        return found.logits
    with progress.task("Running the program as it is shipped", len(segments)) as advance:
        return shipped_logits(harness, segments, advance, simulate=simulate)


def _judge_correctness(
    found: Correctness,
    harness: Harness,
    crossed: Mapping[str, bool],
    facts: ModelFacts,
    index: ReferenceIndex,
    options: ValidateOptions,
) -> ValidationReport:
    """Return the report so far, or raise if the program is wrong or would overflow on its device."""
    summary = f"error {found.max_error:.1e} (tolerance {TOLERANCE:.0e})"
    summary += ", one layer at a time" * index.layerwise
    experts = {}
    if found.experts:
        reached, total = map(sum, zip(*found.experts.values(), strict=True))
        experts = {"reached": reached, "total": total, "near_ties": found.near_ties}
        summary += f", {reached} of {total} experts reached"
    narrow, notes = options.narrow_floats, (*facts.notes, *harness.notes)
    overflow = _first_overflow(found.peaks, narrow) if narrow else None
    if narrow and overflow:
        notes = (*notes, f"{overflow}. {narrow.waiver or narrow.remedy}")
    report = ValidationReport(
        ok=True,
        summary=summary,
        runner=harness.runner,
        layerwise=index.layerwise,
        max_error=finite(found.max_error),
        max_kl=options.max_kl,
        covered=tuple(what for what, done in crossed.items() if done),
        not_covered=tuple(what for what, done in crossed.items() if not done),
        notes=notes,
        experts=experts,
        peak_activation=finite(max(found.peaks.values(), default=None)),
    )
    if index.weight_faults:
        raise _failure(report, f"The program is wrong. {index.weight_faults[0]}.")
    if narrow and overflow and not narrow.waiver:
        raise _failure(report, f"{overflow}, so the card would give NaN or infinity. {narrow.remedy}")
    if found.faults:
        advice = "" if index.layerwise else " validate.layerwise=true shows which layer is at fault, if any."
        raise _failure(
            report, f"The program is wrong. {found.faults[0]}. The tolerance is {TOLERANCE:.0e}.{advice}"
        )
    return report


def _first_overflow(peaks: Mapping[str, float], narrow: NarrowFloats) -> str | None:
    limit = f"the precision {narrow.name} ends at {narrow.largest:.0f}"
    for where, peak in peaks.items():
        if peak > narrow.largest:
            return f"Activations reach {peak:.3g} in {where}, and {limit}"
    return None


def _judge_cost(
    report: ValidationReport,
    harness: Harness,
    logits: ByProbe,
    original: ByProbe,
    narrow: NarrowFloats | None,
) -> ValidationReport:
    """Add the precision's cost to the report, or raise if it is over the budget."""
    precision = harness.spec.precision
    text = measure([trial for trial in harness.trials if not trial.probe.grids], logits, original)
    images = measure([trial for trial in harness.trials if trial.probe.grids], logits, original)
    assert text is not None
    about = "an estimated " * report.kl_is_estimate
    report = replace(
        report,
        summary=f"{report.summary}; {precision} costs {about}KL {text.kl:.2g} (budget {report.max_kl:g}), "
        f"top-1 {text.top1:.0%}; on {report.runner}",
        kl=finite(text.kl),
        top1=text.top1,
        kl_tokens=text.tokens,
        kl_after_images=finite(images.kl) if images else None,
    )
    worst = max(cost.kl for cost in (text, images) if cost)
    if worst == np.inf:
        remedy = narrow.remedy if narrow else "Choose a wider precision."
        raise _failure(report, f"The program gives NaN or infinity: it overflows {precision}. {remedy}")
    if worst > report.max_kl:
        raise _failure(
            report,
            f"The program is right, but {precision} costs {about}KL {worst:.3g} nats per token, over the "
            f"budget of {report.max_kl:g}. Choose a wider precision, or raise validate.max_kl.",
        )
    return report


def _failure(report: ValidationReport, message: str) -> ValidationError:
    return ValidationError(message, replace(report, ok=False, summary=message).as_json())
