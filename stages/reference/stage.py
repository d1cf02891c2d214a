"""The reference stage: what unmodified transformers makes of the probes, before and after rounding."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from stages.errors import InputError
from stages.lib.ir.weight_spec import WeightSpecs
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.facts import ModelFacts
from stages.lib.probes.inputs import make_probes
from stages.lib.probes.outputs import ESTIMATED, ORIGINAL, ROUNDED, ReferenceIndex, save_arrays
from stages.lib.quantize.precision import Precision
from stages.lib.runtime.text import TextCodec
from stages.progress import Progress
from stages.reference.options import ReferenceOptions
from stages.reference.passes import Pass
from stages.reference.reference_model import ReferenceModel
from stages.reference.rounding import as_exported, as_mxfp6


def run(
    out: Path,
    options: ReferenceOptions,
    progress: Progress,
    *,
    model: Path,
    graphs: Mapping[str, Path],
    checkpoint: Checkpoint,
) -> None:
    facts, encode = ModelFacts.read(model), _encoder(model)
    probes = make_probes(facts, encode or str.encode, options.image_sizes)
    with progress.task("Loading transformers' model"):
        reference = ReferenceModel(model, checkpoint, progress, layerwise=options.layerwise)

    def evaluate(name: str, label: str, *, exported: bool) -> None:
        keep = partial(save_arrays, out) if exported else lambda name, arrays: None
        turns = 1 + len(reference.layers) * options.layerwise
        with progress.task(f"Running transformers with {label} weights", len(probes) * turns) as advance:
            logits = Pass(reference, probes, facts.vision, keep, layerwise=options.layerwise).run(advance)
        save_arrays(out, name, logits)

    precision = options.precision
    recipes = {part: WeightSpecs.read(folder).weights for part, folder in graphs.items()}
    stored_as = {"lang": precision.exported_as, "vision": precision.of_part("vision")}
    rounding = as_exported((recipe, stored_as[part]) for part in recipes for recipe in recipes[part])
    evaluate(ORIGINAL, "the original", exported=not rounding)
    if rounding:
        reference.round(rounding)
        evaluate(ROUNDED, precision.exported_as, exported=True)
    if options.precision == Precision.MXFP6:
        reference.round(as_mxfp6(recipes["lang"], reference.untie_tables()))
        evaluate(ESTIMATED, options.precision, exported=False)
    ReferenceIndex(probes, options.layerwise, encode is not None, reference.loaded_by_transformers).write(out)


def _encoder(model: Path) -> Callable[[str], Sequence[int]] | None:
    codec = TextCodec(model)
    try:
        codec.load_encoder()
    except InputError:
        return None
    return codec.encode
