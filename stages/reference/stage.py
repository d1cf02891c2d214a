"""The reference stage runs unmodified transformers on the probes, with the original and shipped weights."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from stages.errors import InputError
from stages.lib.ir.weight_source import WeightSource
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.facts import ModelFacts
from stages.lib.probes.inputs import make_probes
from stages.lib.probes.outputs import ORIGINAL, ROUNDED, ReferenceIndex, save_arrays
from stages.lib.probes.reference_model import ReferenceModel
from stages.lib.runtime.text import TextCodec
from stages.progress import Progress
from stages.reference.options import ReferenceOptions
from stages.reference.passes import Pass
from stages.reference.rounding import ShippedWeights


def run(
    out: Path,
    options: ReferenceOptions,
    progress: Progress,
    *,
    model: Path,
    checkpoint: Checkpoint,
    exports: Mapping[str, Path] | None = None,
    overrides: Path | None = None,
) -> None:
    """Write the probes' outputs. A precision that rounds nothing needs no `exports`.

    `overrides` is the input of that name that the exports were given, if any.
    """
    facts, encode = ModelFacts.read(model), _encoder(model)
    probes = make_probes(facts, encode or str.encode, options.image_sizes)
    with progress.task("Loading transformers' model"):
        reference = ReferenceModel(model, checkpoint, progress, layerwise=options.layerwise)

    def evaluate(name: str, label: str, *, exported: bool) -> None:
        keep = partial(save_arrays, out) if exported else lambda name, arrays: None
        turns = len(reference.layers)
        with progress.task(f"Running transformers with {label} weights", len(probes) * turns) as advance:
            logits = Pass(reference, probes, facts.vision, keep, layerwise=options.layerwise).run(advance)
        save_arrays(out, name, logits)

    precision, exports = options.precision, exports or {}
    shipped = ShippedWeights(exports.values(), WeightSource(reference.parameters, overrides))
    evaluate(ORIGINAL, "the original", exported=not shipped)
    if shipped:
        reference.round(shipped)
        evaluate(ROUNDED, precision.exported_as, exported=True)
    ReferenceIndex(
        probes=probes,
        layerwise=options.layerwise,
        has_tokenizer=encode is not None,
        loaded_by_transformers=reference.loaded_by_transformers,
        weight_faults=tuple(shipped.faults.values()),
    ).write(out)


def _encoder(model: Path) -> Callable[[str], Sequence[int]] | None:
    """Return the tokenizer's `encode`, or None if the checkpoint has no tokenizer that works."""
    codec = TextCodec(model)
    try:
        codec.load_encoder()
    except InputError:
        return None
    return codec.encode
