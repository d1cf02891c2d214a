"""Fits the probes to one program, and runs them through prefill and decode with their own tokens forced."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stages.lib.models.facts import VisionFacts
from stages.lib.probes.arrays import ByProbe
from stages.lib.probes.inputs import Probe
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.spans import Features, Span, image_span


@dataclass(frozen=True)
class Trial:
    """The part of a probe that fits a program's context."""

    probe: Probe
    stops: tuple[int, ...]
    """The positions whose logits are compared. The tokens up to each are given to the program together."""

    @property
    def name(self) -> str:
        return self.probe.name

    @property
    def prompt(self) -> int:
        """The number of tokens that are prefilled first."""
        return self.stops[0] + 1

    @property
    def length(self) -> int:
        return self.stops[-1] + 1

    def together(self, vision: VisionFacts | None) -> int:
        """Return the most tokens that attend to each other, and so need one run."""
        if not (vision and vision.lookahead and self.probe.grids):
            return 1
        return self.prompt if vision.attends_across_prompt else max(map(vision.tokens, self.probe.grids))

    def expected(self, logits: ByProbe) -> np.ndarray:
        """Return the reference's logits at the stops."""
        first = self.probe.kept.index(self.stops[0])
        return logits[self.name][first : first + len(self.stops)]


def fit_trials(probes: Sequence[Probe], ctx_len: int) -> list[Trial]:
    """Return a trial for each probe that has kept positions within the context.

    It stops at the last run of those positions, or at all of them if the probe is there to cross boundaries.
    """
    trials = []
    for probe in probes:
        if kept := [at for at in probe.kept if at + 1 < ctx_len]:
            first = 0 if probe.stops_at_all else max(at for at in kept if at - 1 not in kept)
            trials.append(Trial(probe, tuple(at for at in kept if at >= first)))
    return trials


def rounds(trials: Sequence[Trial], slots: int) -> list[dict[int, Trial]]:
    """Deal the trials to the first and the last slot, two in a round. Any slots between stay padding."""
    used = sorted({0, slots - 1}, reverse=True)
    return [dict(zip(used, trials[at:], strict=False)) for at in range(0, len(trials), len(used))]


def run_round(
    sequences: Sequences,
    trials: Mapping[int, Trial],
    features: Mapping[str, Features],
    vision: VisionFacts | None,
) -> ByProbe:
    """Feed each slot its trial's tokens from one stop to the next, and return the logits at the stops."""
    sequences.release_all()
    logits: dict[int, list[np.ndarray]] = {slot: [] for slot in trials}
    for spans in itertools.zip_longest(*(_spans(trial, features, vision) for trial in trials.values())):
        going_on = {slot: span for slot, span in zip(trials, spans, strict=True) if span}
        for slot, after in sequences.extend(going_on).items():
            logits[slot].append(after)
    return {trial.name: np.concatenate(logits[slot]) for slot, trial in trials.items()}


def _spans(trial: Trial, features: Mapping[str, Features], vision: VisionFacts | None) -> Iterator[Span]:
    ids = np.array(trial.probe.token_ids)
    if vision and trial.probe.grids:
        yield image_span(ids[: trial.prompt], trial.probe.grids, features[trial.name], vision)
    else:
        yield Span(ids[: trial.prompt], adapter=trial.probe.adapter)
    for before, stop in itertools.pairwise(trial.stops):
        yield Span(ids[before + 1 : stop + 1])
