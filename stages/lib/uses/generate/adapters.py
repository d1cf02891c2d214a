"""Compares a program's adapters with transformers, on one short probe for each and one for the base."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from stages.lib.probes.arrays import ORIGINAL, ROUNDED, load_arrays, save_arrays
from stages.lib.probes.comparison import ValidationRun
from stages.lib.probes.report import ValidationReport
from stages.lib.uses.generate.comparison import LogitComparison, trial_probe
from stages.lib.uses.generate.outputs import ReferenceIndex
from stages.lib.uses.generate.short_probe import ShortProbe
from stages.lib.uses.generate.verdict import drift_budget


def join_references(out: Path, base: Path, adapters: Mapping[str, Path]) -> None:
    """Write one reference from the base's and those of the adapters, which are in the order of their ids."""
    labels = {"the base model": base} | {f"the adapter {name}": path for name, path in adapters.items()}
    first = next(iter(adapters.values()))
    (probe,) = (index := ReferenceIndex.read(first)).probes
    for name in (path.stem for path in first.glob("*.npz")):
        # The base has no rounded outputs where no weight is rounded.
        found = (
            load_arrays(at, name) or load_arrays(at, ORIGINAL * (name == ROUNDED)) for at in labels.values()
        )
        save_arrays(out, name, {label: own[probe.name] for label, own in zip(labels, found, strict=True)})
    probes = tuple(replace(probe, name=label, adapter=number) for number, label in enumerate(labels))
    replace(index, probes=probes).write(out)


class AdapterComparison(LogitComparison):
    """Takes the reference that `join_references` wrote. The base's validation has measured the rest."""

    def __init__(self, run: ValidationRun, base: Path, factors: Mapping[str, Path]) -> None:
        """`base` is the base's own reference, and `factors` has each adapter's folder."""
        super().__init__(run)
        self._base, self._factors = base, factors

    def _measure_noise(self) -> float:
        adapted = (self._noise_on(self._index.probes[:1], folder) for folder in self._factors.values())
        return max(self._noise_on(ReferenceIndex.read(self._base).probes), *adapted)

    def judge(self, report: ValidationReport) -> ValidationReport:
        """Raise if the shipped program is far from transformers with the same weights and factors."""
        options, precision = self._options, self._harness.spec.precision
        drift, budget = self._measure_cost().drift, drift_budget(options, precision)
        report = replace(report, runner=self._shipped.runner or self._harness.runner)
        if drift == float("inf"):
            raise report.failed(f"With its adapters: {options.not_finite(report.runner)}")
        if drift > budget and not options.simulates:
            raise report.failed(
                f"The adapters are right, but running them in {precision} puts the program KL {drift:.2g} "
                f"from transformers with the same weights, past the budget of {budget:g}. Choose a wider "
                f"precision. It ran on {report.runner}.",
                "drift",
            )
        return report

    def adapter_probes(self) -> tuple[ShortProbe, ...]:
        """Return a short probe of each adapter, for other kernels and devices."""
        trials = (trial for trial in self._shipped.trials if trial.probe.adapter)
        return tuple(trial_probe(self._harness, self._shipped, trial) for trial in trials)
