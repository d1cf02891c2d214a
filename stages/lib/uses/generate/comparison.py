"""Compares a language model's programs with the reference, first in float32 and then as they are shipped."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from stages.errors import UnsupportedError
from stages.lib.ir.interface import FEATURES
from stages.lib.models.facts import ModelFacts
from stages.lib.probes.arrays import load_arrays
from stages.lib.probes.comparison import Findings, ValidationRun
from stages.lib.probes.inputs import SHORT_PROBE, Probe
from stages.lib.probes.report import ValidationReport
from stages.lib.probes.statistics import Tolerance
from stages.lib.targets.inspection import WHOLE, Segment, by_layer
from stages.lib.uses.generate.correctness import Correctness
from stages.lib.uses.generate.cost import Cost, CostRun
from stages.lib.uses.generate.guessing import judge_guessing
from stages.lib.uses.generate.harness import Harness
from stages.lib.uses.generate.outputs import ReferenceIndex
from stages.lib.uses.generate.short_probe import ShortProbe, TowerAnswer
from stages.lib.uses.generate.trials import Trial
from stages.lib.uses.generate.verdict import drift_budget, findings, judge_cost, judge_loss

_FLOAT32, _NARROWER = 0.005, 0.08
"""The least tolerances, for a program that computes in float32 and for one whose activations are rounded."""


class LogitComparison:
    """Implements `Comparison` for generation."""

    def __init__(self, run: ValidationRun) -> None:
        self._reference, self._options, self._progress = run.reference, run.options, run.progress
        self._facts, self._index = ModelFacts.read(run.bundle.model), ReferenceIndex.read(run.reference)
        self._bundle, self._harness = run.bundle, Harness(run.bundle, run.reference, run.options)
        self._tolerance = Tolerance(self._measure_noise)

    def compare(self) -> Findings:
        try:
            self._found = self._compare(by_layer(self._facts.layers) if self._index.layerwise else [WHOLE])
        except UnsupportedError:
            if not (self._index.layerwise and self._options.may_run_whole):
                raise
            self._found = self._compare([WHOLE])
        return findings(self._found, self._harness, self._facts, self._index, self._options)

    def judge(self, report: ValidationReport) -> ValidationReport:
        harness, options = self._harness, self._options
        report = judge_loss(report, self._facts, self._index, options)
        cost = self._measure_cost()
        report = replace(
            report, runner=self._shipped.runner or harness.runner, kl_is_estimate=options.simulates
        )
        if options.emulated_runs is not None:
            report = replace(report, notes=(*report.notes, _what_was_emulated(self._shipped)))
        report = judge_cost(report, cost, harness.spec.precision, options)
        budget = drift_budget(options, harness.spec.precision)
        runs_whole = options.runs_binary or not self._found.is_layerwise
        return judge_guessing(report, harness, budget, runs_whole=runs_whole)

    def short_probe(self) -> ShortProbe:
        return _short_probe(self._harness, self._shipped, self._reference)

    def _compare(self, segments: Sequence[Segment]) -> Correctness:
        tolerance, watch_peaks = self._tolerance, self._options.narrow_floats is not None
        found = Correctness(self._harness, self._reference, segments, tolerance, watch_peaks=watch_peaks)
        with self._progress.task("Comparing the program with transformers", len(segments)) as advance:
            found.check(advance)
        return found

    def _measure_noise(self) -> float:
        return self._noise_on(self._index.probes)

    def _noise_on(self, probes: Sequence[Probe], adapter: Path | None = None) -> float:
        from stages.lib.uses.generate.noise import measure_noise  # Most validations are spared torch.

        return measure_noise(self._bundle, probes, adapter, self._progress)

    @cached_property
    def _shipped(self) -> CostRun:
        return CostRun(self._harness, self._reference, self._facts.vocab_size, self._options)

    def _measure_cost(self) -> Cost:
        """Run the program as it is shipped, unless the comparison has already done the same arithmetic."""
        harness, options, found, shipped = self._harness, self._options, self._found, self._shipped
        differs = options.card or options.simulates or found.near_ties or not harness.computes_as_shipped
        if not (differs or found.is_layerwise or harness.passages):
            return shipped.measure(found.logits, found.features)
        segments = [WHOLE] if options.runs_binary else found.segments
        total = len(segments) * (1 + len(shipped.passages))
        with self._progress.task("Running the program as it is shipped", total) as advance:
            cost = shipped.run(segments, advance)
        budget = drift_budget(options, harness.spec.precision)
        if math.inf > cost.drift > budget and found.experts and options.emulated_runs is not None:
            # Among an emulator's few tokens, one near-tie of a router outweighs all the others.
            with self._progress.task("Running every probe on the emulator"):
                cost = shipped.run_every_trial()
        if math.inf > cost.drift > budget and found.experts and not options.simulates:
            return replace(cost, drift=min(cost.drift, shipped.steered_drift(found.segments)))
        return cost


def _what_was_emulated(shipped: CostRun) -> str:
    probes = ", ".join(f"{trial.name} ({trial.length} tokens)" for trial in shipped.trials)
    return (
        f"The emulator is slow, so the binary ran only {len(shipped.passages)} of the passages, and these "
        f"probes: {probes}. Its graph ran every probe in float32."
    )


def _least_tolerance(harness: Harness) -> float:
    return _NARROWER if harness.spec.precision.rounds else _FLOAT32


def trial_probe(harness: Harness, shipped: CostRun, trial: Trial) -> ShortProbe:
    """Return a trial as a probe, whose tolerance follows from how the shipped program has answered it."""
    ids = trial.probe.token_ids
    return ShortProbe.of(
        ids[: trial.prompt],
        ids[trial.prompt : trial.length],
        trial.expected(shipped.same_weights),
        shipped.logits[trial.name],
        _least_tolerance(harness),
    )


def _short_probe(harness: Harness, shipped: CostRun, reference: Path) -> ShortProbe:
    probe = trial_probe(harness, shipped, max(shipped.trials, key=lambda trial: trial.name == SHORT_PROBE))
    if (image := next((each for each in harness.probes if each.grids), None)) is None:
        return probe
    port = FEATURES[0]
    expected, validated = load_arrays(reference, port)[image.name], shipped.features[image.name][port]
    return replace(
        probe, tower=TowerAnswer.of(image.grids[0], expected, validated, _least_tolerance(harness))
    )
