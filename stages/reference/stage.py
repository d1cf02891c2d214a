"""The reference stage: what unmodified transformers makes of the probes, before and after rounding."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from stages.errors import InputError
from stages.facts import ModelFacts
from stages.graph.recipe import Recipes
from stages.load.folder import Checkpoint
from stages.precision import PRECISIONS
from stages.progress import Progress
from stages.reference.options import ReferenceOptions
from stages.reference.outputs import ESTIMATED, ORIGINAL, ROUNDED, ReferenceIndex, save_arrays
from stages.reference.passes import Pass
from stages.reference.probes import make_probes
from stages.reference.rounding import as_exported, as_mxfp6
from stages.reference.subject import Subject
from stages.runtime.text import TextCodec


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
        subject = Subject(model, checkpoint, progress, layerwise=options.layerwise)

    def evaluate(name: str, label: str, *, exported: bool) -> None:
        keep = partial(save_arrays, out) if exported else lambda name, arrays: None
        turns = 1 + len(subject.layers) * options.layerwise
        with progress.task(f"Running transformers with {label} weights", len(probes) * turns) as advance:
            logits = Pass(subject, probes, facts.vision, keep, layerwise=options.layerwise).run(advance)
        save_arrays(out, name, logits)

    precision = PRECISIONS[options.precision]
    recipes = {part: Recipes.read(folder).weights for part, folder in graphs.items()}
    stored_as = {"lang": precision.exported_as, "vision": precision.vision}
    rounding = as_exported((recipe, stored_as[part]) for part in recipes for recipe in recipes[part])
    evaluate(ORIGINAL, "the original", exported=not rounding)
    if rounding:
        subject.round(rounding)
        evaluate(ROUNDED, precision.exported_as, exported=True)
    if options.precision == "mxfp6":
        subject.round(as_mxfp6(recipes["lang"], subject.untie_tables()))
        evaluate(ESTIMATED, options.precision, exported=False)
    ReferenceIndex(probes, options.layerwise, encode is not None, subject.loaded_by_transformers).write(out)


def _encoder(model: Path) -> Callable[[str], Sequence[int]] | None:
    codec = TextCodec(model)
    try:
        codec.load_encoder()
    except InputError:
        return None
    return codec.encode
