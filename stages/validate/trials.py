"""The probes as one program can take them, and their teacher-forced run through prefill and decode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stages.lib.models.facts import VisionFacts
from stages.lib.probes.inputs import Probe
from stages.lib.probes.outputs import ByProbe
from stages.lib.runtime.decoder import Decoder
from stages.lib.runtime.rows import Features, Row, image_row


@dataclass(frozen=True)
class Trial:
    probe: Probe
    prompt: int
    """Tokens to prefill."""
    steps: int
    """Tokens to decode after them."""

    @property
    def name(self) -> str:
        return self.probe.name

    def expected(self, logits: ByProbe) -> np.ndarray:
        """The reference's logits after the prompt and after each step."""
        first = self.probe.kept.index(self.prompt - 1)
        return logits[self.name][first : first + self.steps + 1]


def fit_trials(probes: Sequence[Probe], ctx_len: int) -> list[Trial]:
    """Each probe's last run of kept positions that fits the context, if any does."""
    trials = []
    for probe in probes:
        if kept := [at for at in probe.kept if at + 1 < ctx_len]:
            first = max(at for at in kept if at - 1 not in kept)
            trials.append(Trial(probe, first + 1, kept[-1] - first))
    return trials


def rounds(trials: Sequence[Trial], slots: int) -> list[dict[int, Trial]]:
    """Trials by slot: the first and the last take a row each, and any between them stay padding."""
    used = sorted({0, slots - 1}, reverse=True)
    return [dict(zip(used, trials[at:], strict=False)) for at in range(0, len(trials), len(used))]


def run_round(
    decoder: Decoder,
    trials: Mapping[int, Trial],
    features: Mapping[str, Features],
    vision: VisionFacts | None,
) -> ByProbe:
    rows = {slot: _row(trial, features, vision) for slot, trial in trials.items()}
    logits = {slot: [first] for slot, first in decoder.prefill(rows).items()}
    for step in range(max(trial.steps for trial in trials.values())):
        tokens = {slot: t.probe.token_ids[t.prompt + step] for slot, t in trials.items() if step < t.steps}
        for slot, after in decoder.step(tokens).items():
            logits[slot].append(after)
    return {trial.name: np.stack(logits[slot]) for slot, trial in trials.items()}


def _row(trial: Trial, features: Mapping[str, Features], vision: VisionFacts | None) -> Row:
    ids = np.array(trial.probe.token_ids[: trial.prompt])
    if vision and trial.probe.grids:
        return image_row(ids, trial.probe.grids, features[trial.name], vision)
    return Row(ids)
