"""The reference stage runs unmodified transformers on the probes, with the original and shipped weights."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from stages.errors import InputError
from stages.lib.ir.weight_source import WeightSource
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.facts import ModelFacts
from stages.lib.probes.inputs import Passage, make_passages, make_probes
from stages.lib.probes.outputs import ORIGINAL, ROUNDED, ReferenceIndex, save_arrays, save_predictions
from stages.lib.probes.predictions import Predictions
from stages.lib.probes.reference_model import ReferenceModel
from stages.lib.probes.statistics import Mean, token_losses
from stages.lib.runtime.text import TextCodec
from stages.lib.thread_pools import considerate_threads
from stages.progress import Progress
from stages.reference.options import ReferenceOptions
from stages.reference.passes import Pass
from stages.reference.rounding import ShippedWeights

_LOGITS_AT_ONCE = 1 << 25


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
    """Check the exports' weights, and write transformers' outputs on the probes and the passages.

    `overrides` is the input of that name that the exports were given, if any.
    """
    facts, tokenize = ModelFacts.read(model), _encoder(model)
    encode = tokenize or str.encode
    probes = make_probes(facts, encode, options.image_sizes, options.boundaries)
    # Where nothing is rounded there is no cost to measure, and the passages only give the model's loss.
    has_cost = options.precision.rounds
    passages = make_passages(facts, encode, few=options.is_tiny or not has_cost, short=options.is_tiny)
    with progress.task("Loading transformers' model"):
        reference = ReferenceModel(model, checkpoint, progress, layerwise=options.layerwise)

    def run_calls(label: str, calls: Sequence[Callable[[], None]]) -> None:
        with progress.task(
            f"Running transformers with {label} weights", len(calls) * len(reference.layers)
        ) as advance:
            reference.run(calls, advance)

    shipped = ShippedWeights(exports.values(), WeightSource(reference.parameters, overrides))
    losses: dict[str, list[np.ndarray]] = defaultdict(list)
    predict = _predicting(out if has_cost else None, reference, passages, facts.vocab_size, losses)
    if shipped.are_rounded:
        # The probe that crosses boundaries can be long, and says nothing more of the precision's cost.
        with Pass(reference, [probe for probe in probes if not probe.stops_at_all], facts.vision) as original:
            run_calls("the original", [*original.calls, *predict])
        save_arrays(out, ORIGINAL, original.logits)
    reference.round(shipped)
    with Pass(reference, probes, facts.vision, partial(save_arrays, out)) as exported:
        if shipped.are_rounded:
            run_calls(options.precision, exported.calls)
        else:
            run_calls("the original", [*exported.calls, *predict])
    save_arrays(out, ROUNDED if shipped.are_rounded else ORIGINAL, exported.logits)
    shipped.check_the_rest()
    ReferenceIndex(
        probes=probes,
        layerwise=options.layerwise,
        has_tokenizer=tokenize is not None,
        loaded_by_transformers=reference.loaded_by_transformers,
        weight_faults=tuple(shipped.faults.values()),
        weights_checked=shipped.checked,
        passages=passages if has_cost else (),
        noise=exported.noise,
        loss_by_kind={kind: Mean.over(each).value for kind, each in losses.items()},
    ).write(out)


def _predicting(
    out: Path | None,
    reference: ReferenceModel,
    passages: Sequence[Passage],
    vocab_size: int,
    losses: Mapping[str, list[np.ndarray]],
) -> list[Callable[[], None]]:
    """Return the calls that run the passages, in as few batches as fit.

    They add each passage's losses to those of its kind, and store its predictions in `out` if that is given.
    """

    def predict(first: int) -> None:
        batch = passages[first : first + rows]
        logits = reference.logits([passage.token_ids for passage in batch], range(length))
        for seed, (passage, own) in enumerate(zip(batch, logits, strict=True), first):
            losses[passage.kind].append(token_losses(own, passage.token_ids))
            if out:
                save_predictions(out, passage, Predictions.of(own, seed))

    length = len(passages[0].token_ids)
    rows = max(1, _LOGITS_AT_ONCE // (length * vocab_size))
    return [partial(predict, first) for first in range(0, len(passages), rows)]


def _encoder(model: Path) -> Callable[[str], Sequence[int]] | None:
    """Return the tokenizer's `encode`, or None if the checkpoint has no tokenizer that works."""
    codec = TextCodec(model)
    try:
        codec.load()
    except InputError:
        return None
    return codec.encode
