"""Runs transformers on a short probe, with the exported weights and one of `model.adapters`."""

from collections.abc import Mapping
from pathlib import Path

from stages.lib.ir.factors import merging
from stages.lib.ir.weight_source import WeightSource
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.probes.comparison import ReferenceRun
from stages.lib.probes.options import ReferenceOptions
from stages.lib.probes.reference_model import ReferenceModel
from stages.lib.thread_pools import considerate_threads
from stages.lib.uses.generate.reference import record_short_probe
from stages.progress import Progress
from stages.reference.rounding import ShippedWeights


@considerate_threads()
def run(
    out: Path,
    options: ReferenceOptions,
    progress: Progress,
    *,
    model: Path,
    adapter: Path,
    checkpoint: Checkpoint,
    exports: Mapping[str, Path],
    overrides: Path | None = None,
) -> None:
    """As in peft, a parameter becomes W + scale * B @ A. Only W is rounded, as it was exported."""
    with progress.task("Loading transformers' model"):
        reference = ReferenceModel(model, checkpoint, progress, layerwise=options.layerwise)
    reference.round(ShippedWeights(model, exports.values(), WeightSource(reference.parameters, overrides)))
    reference.round(merging(adapter))
    record_short_probe(ReferenceRun(out, model, options, reference, None, progress))
