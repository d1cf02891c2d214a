"""Fits the probes to one program, and runs them through prefill and decode with their own tokens forced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stages.lib.models.facts import VisionFacts
from stages.lib.probes.inputs import Probe
from stages.lib.probes.outputs import ByProbe
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.spans import Features, Span, image_span


@dataclass(frozen=True)
class Trial:
    """The part of a probe that fits a program's context."""

    probe: Probe
    prompt: int
    """The number of tokens to prefill."""
    steps: int
    """The number of tokens to decode after them."""

    @property
    def name(self) -> str:
        return self.probe.name

    def expected(self, logits: ByProbe) -> np.ndarray:
        """Return the reference's logits after the prompt and after each step."""
        first = self.probe.kept.index(self.prompt - 1)
        return logits[self.name][first : first + self.steps + 1]


def fit_trials(probes: Sequence[Probe], ctx_len: int) -> list[Trial]:
    """Return a trial for each probe's last run of kept positions that fits the context, if any does."""
    trials = []
    for probe in probes:
        if kept := [at for at in probe.kept if at + 1 < ctx_len]:
            first = max(at for at in kept if at - 1 not in kept)
            trials.append(Trial(probe, first + 1, kept[-1] - first))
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
    """Prefill each slot's trial, feed it the probe's next tokens one at a time, and return the logits."""
    sequences.release_all()
    prompts = {slot: _prompt(trial, features, vision) for slot, trial in trials.items()}
    logits = {slot: [first] for slot, first in sequences.extend(prompts).items()}
    for step in range(max(trial.steps for trial in trials.values())):
        spans = {
            slot: Span([t.probe.token_ids[t.prompt + step]]) for slot, t in trials.items() if step < t.steps
        }
        for slot, after in sequences.extend(spans).items():
            logits[slot].append(after)
    return {trial.name: np.concatenate(logits[slot]) for slot, trial in trials.items()}


def _prompt(trial: Trial, features: Mapping[str, Features], vision: VisionFacts | None) -> Span:
    ids = np.array(trial.probe.token_ids[: trial.prompt])
    if vision and trial.probe.grids:
        return image_span(ids, trial.probe.grids, features[trial.name], vision)
    return Span(ids)
