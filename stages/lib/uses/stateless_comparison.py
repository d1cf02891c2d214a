"""Compares the outputs of a `StatelessUse` with transformers', through the object that its users run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from stages.errors import InputError
from stages.lib.probes.arrays import ORIGINAL, ROUNDED, ByProbe, load_arrays, save_arrays
from stages.lib.probes.comparison import Findings, ReferenceRun, ValidationRun
from stages.lib.probes.report import ValidationReport, finite
from stages.lib.probes.statistics import TOLERANCE
from stages.lib.runtime.bundle import PROBE_FILE, PartFiles
from stages.lib.runtime.session import Session, Tensors
from stages.lib.targets import find_target
from stages.lib.targets.inspection import PEAK, Inspection
from stages.records import Record

if TYPE_CHECKING:
    from stages.lib.uses.stateless import StatelessUse


@dataclass(frozen=True)
class _Probes(Record):
    FILE = "probes.json"
    FORMAT = 3

    inputs: dict[str, Any]


@dataclass(frozen=True)
class OutputProbe(Record):
    """Is the short probe of a stateless use: one input, with the reference's output for it."""

    FILE = PROBE_FILE
    FORMAT = 3

    name: str
    input: Any
    output: Any
    tolerance: float
    least_size: float

    def fault(self, use: "StatelessUse", program: Any) -> str:
        actual = use.actual(program, {self.name: self.input})[self.name]
        error = _error(actual, np.array(self.output), self.least_size)
        if error <= self.tolerance:
            return ""
        return f"Its output on a short probe is {error:.2g} from transformers', past {self.tolerance:.2g}."


def record_reference(use: "StatelessUse", run: ReferenceRun, inputs: Mapping[str, Any]) -> None:
    (probes := _Probes(dict(inputs))).write(run.out)
    calls = [partial(use.expected, run.reference.network, probe) for probe in probes.inputs.values()]
    save_arrays(run.out, ORIGINAL, dict(zip(probes.inputs, run.run(calls), strict=True)))
    if run.round_weights:
        run.round_weights()
        outputs = run.run(calls, run.options.precision)
        save_arrays(run.out, ROUNDED, dict(zip(probes.inputs, outputs, strict=True)))


class OutputComparison:
    """Implements `Comparison` for a stateless use."""

    def __init__(self, use: "StatelessUse", run: ValidationRun) -> None:
        self._use, self._run, self._probes = use, run, _Probes.read(run.reference).inputs
        self._original = load_arrays(run.reference, ORIGINAL)
        self._same_weights = load_arrays(run.reference, ROUNDED) or self._original
        self._precision = run.bundle.main_spec.precision
        self._drift_limit = use.drift_limit if self._precision.rounds else TOLERANCE
        self._least_size = use.least_size(self._original)
        self._peaks: dict[str, float] = {}
        self._drifts: dict[str, float] = {}

    def compare(self) -> Findings:
        watch_peaks = self._run.options.narrow_floats is not None
        actual, runner = self._outputs(Inspection(exact=True, record_peaks=watch_peaks))
        if not actual:
            raise InputError("None of the use's probes fits the program's shapes. Raise ctx_len.")
        errors = self._errors(actual, self._same_weights)
        faults = [
            f"Its output for the probe {name!r} differs from transformers' by {error:.2g} of its size"
            for name, error in errors.items()
            if error > TOLERANCE
        ]
        summary = f"error {(worst := max(errors.values())):.1e} (tolerance {TOLERANCE:.1e})"
        report = ValidationReport(True, summary, runner, layerwise=False, max_error=finite(worst))
        tried = {f"the probe {name!r}": name in actual for name in self._probes}
        return Findings(report.having_tried(tried), faults, self._peaks)

    def judge(self, report: ValidationReport) -> ValidationReport:
        options = self._run.options
        actual, runner = self._outputs(Inspection(simulate=True) if options.simulates else None)
        report, self._drifts = replace(report, runner=runner), self._errors(actual, self._same_weights)
        if (drift := max(self._drifts.values())) == math.inf:
            raise report.failed(options.not_finite(runner))
        if drift > self._drift_limit and not options.simulates:
            raise report.failed(
                f"The program's graph is right, but running in {self._precision} puts its output {drift:.2g} "
                f"of its size from transformers' with the same weights, past {self._drift_limit:g}. Choose a "
                f"wider precision. If that is no better, the runtime is at fault. It ran on {runner}.",
                "drift",
            )
        figures = {"error": max(self._errors(actual, self._original).values())}
        figures |= self._use.figures(actual, self._original)
        costs = ", ".join(
            f"{name} {figure:.{2 if name == 'error' else 5}g}" for name, figure in figures.items()
        )
        summary = f"{report.summary}; {self._precision} gives {'an estimated ' * options.simulates}{costs}"
        stored = {name: finite(float(figure)) for name, figure in figures.items()}
        return replace(report, summary=f"{summary}; on {runner}", figures=stored)

    def short_probe(self) -> OutputProbe:
        name, drift = next(iter(self._drifts.items()))
        tolerance = max(self._drift_limit, 1.1 * drift)  # It always admits the runner that was validated.
        output = self._same_weights[name].tolist()
        return OutputProbe(name, self._probes[name], output, tolerance, self._least_size)

    def _errors(self, actual: ByProbe, expected: ByProbe) -> dict[str, float]:
        return {name: _error(output, expected[name], self._least_size) for name, output in actual.items()}

    def _outputs(self, inspection: Inspection | None) -> tuple[ByProbe, str]:
        """Return the probes' outputs, and what ran them. An inspection of None means as shipped."""
        target, where = find_target(self._run.options.target), self._run.options.run

        def open_session(files: PartFiles) -> Any:
            if inspection is None:
                return target.open_session(files, where)
            return _PeakWatcher(target.open_inspected(files, where, inspection).session, self._peaks)

        with self._use.open(self._run.bundle, open_session, where, self._run.progress) as program:
            return self._use.actual(program, self._probes), program.runner


class _PeakWatcher:
    """Stands in for a session, and keeps the largest activation that each layer reports."""

    def __init__(self, session: Session, peaks: dict[str, float]) -> None:
        self._session, self._peaks = session, peaks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def run(self, feeds: Tensors) -> dict[str, np.ndarray]:
        outputs = self._session.run(feeds)
        for port in [port for port in outputs if port.startswith(f"{PEAK}.")]:
            layer = f"layer {port.split('.')[1]}"
            self._peaks[layer] = max(self._peaks.get(layer, 0), float(outputs.pop(port)))
        return outputs


def _error(actual: np.ndarray, expected: np.ndarray, least_size: float) -> float:
    """Return the largest difference over the largest expected value. NaN or another shape is infinite."""
    if actual.shape != expected.shape or not np.isfinite(actual).all() or not np.isfinite(expected).all():
        return math.inf
    return float(np.abs(actual - expected).max()) / max(float(np.abs(expected).max()), least_size, 1e-30)
