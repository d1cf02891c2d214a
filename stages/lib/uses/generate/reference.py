"""Records transformers' logits on the probes, and its predictions on the passages."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from stages.errors import InputError
from stages.lib.models.facts import ModelFacts
from stages.lib.probes.arrays import ORIGINAL, ROUNDED, save_arrays
from stages.lib.probes.comparison import ReferenceRun
from stages.lib.probes.inputs import SHORT_PROBE, Passage, make_passages, make_probes
from stages.lib.probes.reference_model import ReferenceModel
from stages.lib.probes.statistics import Mean, token_losses
from stages.lib.runtime.text.codec import TextCodec
from stages.lib.thread_pools import on_all_cores
from stages.lib.uses.generate.head_reference import HeadReference
from stages.lib.uses.generate.outputs import ReferenceIndex, save_predictions
from stages.lib.uses.generate.passes import Pass
from stages.lib.uses.generate.predictions import Predictions

_LOGITS_AT_ONCE = 1 << 25


def record_reference(run: ReferenceRun) -> None:
    out, options, reference = run.out, run.options, run.reference
    facts, tokenize = ModelFacts.read(run.model), _encoder(run.model)
    encode = tokenize or str.encode
    probes = make_probes(facts, encode, options.image_sizes, options.boundaries)
    # Where nothing is rounded there is no cost to measure, and the passages only give the model's loss.
    has_cost = options.precision.rounds
    passages = make_passages(facts, encode, few=options.is_tiny or not has_cost, short=options.is_tiny)
    losses: dict[str, list[np.ndarray]] = defaultdict(list)
    predict = _predicting(out if has_cost else None, reference, passages, facts.vocab_size, losses)
    if run.round_weights:
        # The probe that crosses boundaries can be long, and says nothing more of the precision's cost.
        with Pass(reference, [probe for probe in probes if not probe.stops_at_all], facts.vision) as original:
            run.run([*original.calls, *predict])
        save_arrays(out, ORIGINAL, original.logits)
        run.round_weights()
    head = HeadReference(reference, probes) if options.has_draft_head else None
    with Pass(reference, probes, facts.vision, partial(save_arrays, out)) as exported:
        calls = [*exported.calls, head.run_model] if head else exported.calls
        if run.round_weights:
            run.run(calls, options.precision)
        else:
            run.run([*calls, *predict])
    if head:
        head.save(out)
    save_arrays(out, ROUNDED if run.round_weights else ORIGINAL, exported.logits)
    ReferenceIndex(
        probes=probes,
        layerwise=options.layerwise,
        has_tokenizer=tokenize is not None,
        passages=passages if has_cost else (),
        loss_by_kind={kind: Mean.over(each).value for kind, each in losses.items()},
    ).write(out)


def record_short_probe(run: ReferenceRun) -> None:
    """Record the short probe alone, with the weights that the reference has by now."""
    facts, tokenize = ModelFacts.read(run.model), _encoder(run.model)
    probes = tuple(
        each for each in make_probes(facts, tokenize or str.encode, ()) if each.name == SHORT_PROBE
    )
    with Pass(run.reference, probes, None, partial(save_arrays, run.out)) as adapted:
        run.run(adapted.calls, "the adapter's")
    save_arrays(run.out, ROUNDED, adapted.logits)
    ReferenceIndex(probes, run.options.layerwise, tokenize is not None).write(run.out)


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

        def score(row: int) -> np.ndarray:
            if out:
                save_predictions(out, batch[row], Predictions.of(logits[row], seed=first + row))
            return token_losses(logits[row], batch[row].token_ids)

        for passage, own in zip(batch, on_all_cores(score, range(len(batch))), strict=True):
            losses[passage.kind].append(own)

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
