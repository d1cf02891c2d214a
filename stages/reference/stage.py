"""The reference stage runs unmodified transformers on the probes, with the original and shipped weights."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from stages.lib.ir.weight_source import WeightSource
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.probes.comparison import ReferenceRun, WeightCheck
from stages.lib.probes.options import ReferenceOptions
from stages.lib.probes.reference_model import ReferenceModel
from stages.lib.thread_pools import considerate_threads
from stages.lib.uses import find_use
from stages.progress import Progress
from stages.reference.rounding import ShippedWeights


@considerate_threads()
def run(
    out: Path,
    options: ReferenceOptions,
    progress: Progress,
    *,
    model: Path,
    checkpoint: Checkpoint,
    exports: Mapping[str, Path],
    overrides: Path | None = None,
) -> None:
    """Check the exports' weights, and have the use record transformers' outputs.

    `overrides` is the input of that name that the exports were given, if any.
    """
    use = find_use(options.use)
    with progress.task("Loading transformers' model"):
        reference = ReferenceModel(
            model, checkpoint, progress, layerwise=options.layerwise, model_class=use.model_class
        )
    shipped = ShippedWeights(model, exports.values(), WeightSource(reference.parameters, overrides))
    round_weights = partial(reference.round, shipped)
    if not shipped.are_rounded:
        round_weights()  # This changes none of them, but it checks each as it is loaded.
    use.record_reference(
        ReferenceRun(out, model, options, reference, round_weights if shipped.are_rounded else None, progress)
    )
    shipped.check_the_rest()
    WeightCheck(tuple(shipped.faults.values()), shipped.checked, reference.loaded_by_transformers).write(out)
