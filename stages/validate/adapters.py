"""Validates the program that has the adapters. Its base has passed, so a short probe of each will do.

The probes run two at a time in one batch, with the base's among them, and are compared as the base's were.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from stages.lib.models.facts import ModelFacts
from stages.lib.probes.comparison import ValidationRun, WeightCheck
from stages.lib.probes.options import ValidateOptions
from stages.lib.probes.report import ValidationReport
from stages.lib.runtime.bundle import Bundle, PartFiles
from stages.lib.thread_pools import considerate_threads
from stages.lib.uses.generate.adapters import AdapterComparison, join_references
from stages.lib.uses.generate.short_probe import ShortProbe
from stages.progress import Progress
from stages.validate.stage import judge_correctness


@considerate_threads()
def run(
    out: Path,
    options: ValidateOptions,
    progress: Progress,
    *,
    model: Path,
    reference: Path,
    validation: Path,
    adapters: Mapping[str, Path],
    factors: Mapping[str, Path],
    programs: Mapping[str, Path],
) -> None:
    """Write the base's report and short probe, each with the adapters added, or raise a `ValidationError`."""
    bundle = Bundle(model, {name: PartFiles.at(folder) for name, folder in programs.items()})
    if bundle.main_spec.resizable:
        options = replace(options, run=replace(options.run, slots=2))
    with TemporaryDirectory() as folder:
        join_references(Path(folder), reference, {name: adapters[name] for name in bundle.adapters})
        comparison = AdapterComparison(
            ValidationRun(bundle, Path(folder), options, progress), reference, factors
        )
        found = comparison.compare()
        own = judge_correctness(found, WeightCheck.read(reference), ModelFacts.read(model), options)
        own = comparison.judge(own)
        replace(ShortProbe.read(validation), adapters=comparison.adapter_probes()).write(out)
    base, count = ValidationReport.read(validation), len(adapters)
    summary = f"{base.summary}; with {count} adapter{'s' * (count > 1)}, error {own.max_error:.1e}"
    cases = {f"the adapter {name}": True for name in bundle.adapters}
    replace(base, summary=summary, adapter_error=own.max_error).having_tried(cases).write(out)
