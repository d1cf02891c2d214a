"""The validate stage answers two questions apart: is the program right, and what did the precision cost?"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from stages.errors import UnsupportedError
from stages.lib.models.facts import ModelFacts
from stages.lib.probes.outputs import ReferenceIndex
from stages.lib.runtime.bundle import Bundle, Part
from stages.lib.targets.inspection import WHOLE, Segment, by_layer
from stages.lib.thread_pools import considerate_threads
from stages.progress import Progress
from stages.validate.correctness import Correctness
from stages.validate.cost import CostRun
from stages.validate.harness import Harness
from stages.validate.measures import tolerance_for
from stages.validate.options import ValidateOptions
from stages.validate.short_probe import make_short_probe
from stages.validate.verdict import drift_budget, judge_correctness, judge_cost, judge_loss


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
    facts, index = ModelFacts.read(model), ReferenceIndex.read(reference)
    harness = Harness(
        Bundle(model, {name: Part.at(folder) for name, folder in programs.items()}), reference, options
    )
    watch_peaks = options.narrow_floats is not None

    def compare(segments: Sequence[Segment]) -> Correctness:
        found = Correctness(harness, reference, segments, tolerance_for(index.noise), watch_peaks=watch_peaks)
        with progress.task("Comparing the program with transformers", len(segments)) as advance:
            found.check(advance)
        return found

    try:
        found = compare(by_layer(facts.layers) if index.layerwise else [WHOLE])
    except UnsupportedError:
        if not (index.layerwise and options.may_run_whole):
            raise
        found = compare([WHOLE])
    report = judge_correctness(found, harness, facts, index, options)
    report = judge_loss(report, facts, index, options)

    simulate = options.narrow_floats is not None and not options.card
    shipped = CostRun(harness, reference, facts.vocab_size, simulate=simulate)
    is_same_arithmetic = harness.computes_as_shipped and not (options.card or simulate or found.near_ties)
    if is_same_arithmetic and not (found.is_layerwise or harness.passages):
        cost = shipped.measure(found.logits, found.features)
    else:
        segments = [WHOLE] if options.card else found.segments
        total = len(segments) * (1 + len(harness.passages))
        with progress.task("Running the program as it is shipped", total) as advance:
            cost = shipped.run(segments, advance)
        strays = math.inf > cost.drift > drift_budget(report, harness.spec.precision)
        if strays and found.experts and not simulate:
            cost = replace(cost, drift=min(cost.drift, shipped.steered_drift(found.segments)))
    report = replace(report, runner=harness.runner, kl_is_estimate=simulate)
    judge_cost(report, cost, harness.spec.precision, options).write(out)
    make_short_probe(harness, shipped, reference).write(out)
