"""Measures what the precision cost, by running the shipped program against the original weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stages.lib.probes.outputs import ByProbe
from stages.lib.probes.statistics import divergence
from stages.lib.targets.inspection import HIDDEN_IN, HIDDEN_OUT, Inspection, Segment
from stages.progress import Advance
from stages.validate.harness import Harness
from stages.validate.recording import Recording
from stages.validate.trials import Trial


@dataclass(frozen=True)
class Cost:
    """Says how far a program's predictions are from those of the original weights."""

    kl: float
    """The mean over tokens, in nats."""
    top1: float
    tokens: int


def shipped_logits(
    harness: Harness, segments: Sequence[Segment], advance: Advance, *, simulate: bool
) -> ByProbe:
    """Return each trial's logits. A segment gets the program's own hidden states, so errors add up."""
    features = harness.encode_images(Inspection(simulate=True) if simulate else None, Recording())
    given: dict[str, ByProbe] = {}
    for segment in segments:
        recording = Recording(given)
        inspection = Inspection(simulate=simulate, segment=segment)
        logits = harness.run_trials(None if inspection == Inspection() else inspection, recording, features)
        given = {HIDDEN_IN: recording.recorded().get(HIDDEN_OUT, {})}
        advance(1)
    return logits


def measure(trials: Sequence[Trial], logits: ByProbe, original: ByProbe) -> Cost | None:
    """Return the cost over these trials, or None if there are none."""
    if not trials:
        return None
    actual = np.concatenate([logits[trial.name] for trial in trials])
    expected = np.concatenate([trial.expected(original) for trial in trials])
    agreement = actual.argmax(-1) == expected.argmax(-1)
    return Cost(float(divergence(actual, expected).mean()), float(agreement.mean()), len(actual))
