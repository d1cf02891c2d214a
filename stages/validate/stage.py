"""The validate stage answers two questions apart: is the program right, and what did the precision cost?"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from stages.lib.models.facts import ModelFacts
from stages.lib.probes.comparison import Findings, ValidationRun, WeightCheck
from stages.lib.probes.options import ValidateOptions
from stages.lib.probes.report import ValidationReport, finite
from stages.lib.quantize.precision import NarrowFloats
from stages.lib.runtime.bundle import Bundle, PartFiles
from stages.lib.thread_pools import considerate_threads
from stages.lib.uses import find_use
from stages.progress import Progress


@considerate_threads()
def run(
    out: Path,
    options: ValidateOptions,
    progress: Progress,
    *,
    model: Path,
    reference: Path,
    programs: Mapping[str, Path],
) -> None:
    """Write the report and a short probe into `out`, or raise a `ValidationError` with the report."""
    bundle = Bundle(model, {name: PartFiles.at(folder) for name, folder in programs.items()})
    comparison = find_use(options.use).comparison(ValidationRun(bundle, reference, options, progress))
    found = comparison.compare()
    report = judge_correctness(found, WeightCheck.read(reference), ModelFacts.read(model), options)
    comparison.judge(report).write(out)
    comparison.short_probe().write(out)


def judge_correctness(
    found: Findings, weights: WeightCheck, facts: ModelFacts, options: ValidateOptions
) -> ValidationReport:
    """Return the report so far, or raise if the program is wrong or would overflow on its device."""
    narrow, notes = options.narrow_floats, (*facts.notes, *found.report.notes)
    overflow = _first_overflow(found.peaks, narrow) if narrow else None
    if narrow and overflow:
        notes = (*notes, f"{overflow}. {narrow.waiver or narrow.remedy}")
    cases = {"transformers' own reading of the checkpoint's tensors": weights.loaded_by_transformers}
    if narrow:
        compiler = " and compiler" * narrow.is_simulated
        cases[f"the card's own {narrow.name} arithmetic{compiler}"] = options.card is not None
    peak = finite(max(found.peaks.values(), default=None))
    report = replace(found.report, notes=notes, weights_checked=weights.checked, peak_activation=peak)
    report = report.having_tried(cases)
    if weights.faults:
        raise report.failed(f"The program is wrong. {weights.faults[0]}.")
    if narrow and overflow and not narrow.waiver:
        raise report.failed(f"{overflow}, so the card would give NaN or infinity. {narrow.remedy}")
    if found.faults:
        tolerance = f"The tolerance is {report.tolerance:.1e}."
        raise report.failed(f"The program is wrong. {found.faults[0]}. {tolerance} {found.advice}".strip())
    return report


def _first_overflow(peaks: Mapping[str, float], narrow: NarrowFloats) -> str | None:
    limit = f"the precision {narrow.name} ends at {narrow.largest:.0f}"
    for where, peak in peaks.items():
        if peak > narrow.largest:
            return f"Activations reach {peak:.3g} in {where}, and {limit}"
    return None
