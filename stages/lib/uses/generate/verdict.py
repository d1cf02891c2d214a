"""Turns what validation found into a report, and raises a `ValidationError` where that fails the build."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stages.lib.models.facts import ModelFacts
from stages.lib.probes.comparison import Findings
from stages.lib.probes.options import ValidateOptions
from stages.lib.probes.report import ValidationReport, finite
from stages.lib.quantize.precision import Precision
from stages.lib.uses.generate.correctness import Correctness
from stages.lib.uses.generate.cost import Cost
from stages.lib.uses.generate.harness import Harness
from stages.lib.uses.generate.outputs import ReferenceIndex
from stages.lib.uses.generate.trials import Trial

_SHARE_OF_CHANCE = 0.9
"""A model must have a loss below this share of a guess's. Constant logits have just the loss of a guess."""


def findings(
    found: Correctness, harness: Harness, facts: ModelFacts, index: ReferenceIndex, options: ValidateOptions
) -> Findings:
    """Return what the comparison in float32 found, with the report so far."""
    summary = f"error {found.max_error:.1e} (tolerance {found.tolerance.value:.1e})"
    summary += ", one layer at a time" * found.is_layerwise
    experts = {}
    if found.experts:
        reached, total = map(sum, zip(*found.experts.values(), strict=True))
        experts = {"reached": reached, "total": total, "near_ties": found.near_ties}
        summary += f", {reached} of {total} experts reached"
    crossed = coverage(harness, facts, index)
    crossed |= {f"positions past {what}": harness.reach > position for what, position in options.boundaries}
    if harness.spec.interface.draft_head:
        crossed["the draft head's logits"] = found.has_checked_head
    report = ValidationReport(
        ok=True,
        summary=summary,
        runner=harness.runner,
        layerwise=found.is_layerwise,
        max_error=finite(found.max_error),
        tolerance=found.tolerance.value,
        noise=found.tolerance.noise,
        max_kl=options.max_kl,
        notes=tuple(harness.notes),
        warnings=_warn_of_gaps(harness, options.boundaries),
        experts=experts,
    )
    advice = "" if found.is_layerwise else "validate.layerwise=true shows which layer is at fault, if any."
    return Findings(report.having_tried(crossed), found.faults, found.peaks, advice)


def judge_loss(
    report: ValidationReport, facts: ModelFacts, index: ReferenceIndex, options: ValidateOptions
) -> ValidationReport:
    """Add the model's own loss to the report, and raise if it predicts text no better than chance.

    A program and the reference can agree on weights that were misread or damaged, and only this shows it.
    One kind of text is enough, since a model may know only code, or only one language.
    """
    losses, chance = index.loss_by_kind, math.log(facts.vocab_size)
    loss, exemption = statistics.fmean(losses.values()), _exemption(facts, index, options)
    found = f"loss {loss:.3g} where chance is {chance:.3g}"
    report = replace(
        report,
        summary=f"{report.summary}; {found}" + f" (not judged, since {exemption})" * bool(exemption),
        loss=finite(loss),
        loss_by_kind={kind: finite(each) for kind, each in losses.items()},
        chance_loss=chance,
        loss_exemption=exemption,
    )
    if min(losses.values()) < _SHARE_OF_CHANCE * chance:
        return report
    dead = f"The model predicts real text no better than chance: it has {found}, in nats per token."
    if exemption is None:
        raise report.failed(
            f"{dead} The program agrees with transformers, so the fault is in what both were given. The "
            "weights may be damaged or badly merged, stored in a layout or quantisation that is misread, or "
            "not those of this config and tokenizer. If they are meant to be random, or the model is not "
            "one of text, set validate.random_weights=true.",
            "chance",
        )
    return (
        report
        if facts.untrained
        else replace(report, warnings=(*report.warnings, f"{dead} It passes since {exemption}."))
    )


def _exemption(facts: ModelFacts, index: ReferenceIndex, options: ValidateOptions) -> str | None:
    if facts.untrained:
        return facts.untrained
    if options.random_weights:
        return "validate.random_weights is true"
    return None if index.has_tokenizer else "the checkpoint has no tokenizer to read text with"


def _warn_of_gaps(harness: Harness, boundaries: Sequence[tuple[str, int]]) -> tuple[str, ...]:
    if not (missed := {what: position for what, position in boundaries if position >= harness.reach}):
        return ()
    return (
        f"Validation did not try positions past {' or '.join(missed)}. "
        f"With validate.max_boundary={max(missed.values())} it does, which takes longer.",
    )


def drift_budget(options: ValidateOptions, precision: Precision) -> float:
    """Return how far the shipped program may lie from transformers with the same weights."""
    if options.narrow_floats and (max_drift := options.narrow_floats.max_drift):
        return max(max_drift, options.max_kl) if options.is_users_budget else max_drift
    return max(options.max_kl, precision.kl_budget)


def judge_cost(
    report: ValidationReport, cost: Cost, precision: Precision, options: ValidateOptions
) -> ValidationReport:
    """Add the precision's cost to the report. Past the user's budget that raises, and past ours it warns."""
    costs, budget = f"{precision} costs {'an estimated ' * report.kl_is_estimate}KL", options.max_kl
    error = "" if cost.kl.error is None else f" ± {cost.kl.error:.1g}"
    on_text = f"{cost.kl.value:.2g}{error} over {cost.kl.tokens} tokens"
    report = replace(
        report,
        summary=f"{report.summary}; {costs} {on_text} (budget {budget:g}), top-1 {cost.top1.value:.0%}; "
        f"on {report.runner}",
        kl=finite(cost.kl.value),
        kl_error=cost.kl.error,
        kl_tokens=cost.kl.tokens,
        kl_by_kind={kind: finite(kl) for kind, kl in cost.kl_by_kind.items()},
        kl_after_images=finite(cost.kl_after_images),
        top1=cost.top1.value,
        top1_error=cost.top1.error,
    )
    worst = max(cost.kl.value, cost.kl_after_images or 0)
    if math.inf in (worst, cost.drift):
        raise report.failed(options.not_finite(report.runner))
    figure = on_text if worst == cost.kl.value else f"{worst:.2g} after images"
    over = f"The program is right, but {costs} {figure}, which is past the"
    remedy = options.remedy
    if cost.drift > (max_drift := drift_budget(options, precision)) and not report.kl_is_estimate:
        raise report.failed(
            f"The program's graph is right, but running in {precision} puts it KL {cost.drift:.2g} from "
            f"transformers with the same weights, past the budget of {max_drift:g}. Choose a wider "
            "precision. If that is no better, the compiler or the runtime is at fault. "
            f"It ran on {report.runner}.",
            "drift",
        )
    if worst > budget and options.is_users_budget:
        raise report.failed(f"{over} budget of {budget:g}. {remedy}, or raise validate.max_kl.", "budget")
    if worst > budget:
        warning = f"{over} default budget of {budget:g}. {remedy}, or set validate.max_kl to what you accept."
        return replace(report, warnings=(*report.warnings, warning))
    return report


def coverage(harness: Harness, facts: ModelFacts, reference: ReferenceIndex) -> dict[str, bool]:
    """Return whether each case was tried, by its description. One that the shapes rule out is not listed."""
    chunk, trials, room = harness.shapes.prefill_seq_len, harness.trials, harness.shapes.ctx_len - 1
    reach = harness.reach
    crossed = {
        "a prompt of one token": any(trial.prompt == 1 for trial in trials),
        "a second prompt after the first": len(harness.rounds) > 1,
        "real text, which needs the checkpoint's tokenizer": reference.has_tokenizer,
        "a full context" if reach == room else f"positions past {reach}": reach == room,
    }
    if room > 1:
        crossed["decode steps"] = any(stop - 1 in trial.stops for trial in trials for stop in trial.stops)
    if room > 2 * chunk:
        crossed["a prompt of more than two chunks"] = any(trial.prompt > 2 * chunk for trial in trials)
    if chunk > 1:
        crossed["a last chunk that is not full"] = any(trial.prompt % chunk for trial in trials)
    if harness.shapes.slots > 1:
        crossed["unequal rows in a batch"] = any(len(rows) > 1 for rows in harness.rounds)
    if vision := facts.vision:
        grids = {grid for trial in trials for grid in trial.probe.grids}
        spans = [_image_chunks(trial, vision.image_token_id, chunk) for trial in trials if trial.probe.grids]
        fitting = {grid for grid in harness.grids if vision.tokens(grid) < room}
        if fitting:
            crossed["an image of every compiled size"] = grids >= fitting
        if any(down != across for down, across in fitting):
            crossed["an image that is not square"] = any(down != across for down, across in grids)
        if fitting and room > chunk and not vision.lookahead:
            crossed["an image that spans chunks"] = any((np.diff(span) == 1).any() for span in spans)
        if fitting and room > 2 * chunk and not vision.attends_across_prompt:
            apart = any((np.diff(span) > 1).any() for span in spans)
            crossed["two images with a whole chunk of text between"] = apart
    return crossed


def _image_chunks(trial: Trial, token: int, chunk: int) -> np.ndarray:
    """Return the indices of the chunks that hold image tokens."""
    return np.unique(np.flatnonzero(np.equal(trial.probe.token_ids[: trial.prompt], token)) // chunk)
