"""Makes the short probe that a validated program carries to other runners."""

from dataclasses import replace
from pathlib import Path

from stages.lib.ir.interface import FEATURES
from stages.lib.probes.outputs import load_arrays
from stages.lib.probes.short_probe import ShortProbe, TowerAnswer
from stages.validate.cost import CostRun
from stages.validate.harness import Harness

_PROBE = "recipe"
"""Its prompt is long enough for the kernels of prefill, and short enough to take little time."""
_FLOAT32, _NARROWER = 0.005, 0.08
"""The least tolerances, for a program that computes in float32 and for one whose activations are rounded."""


def make_short_probe(harness: Harness, shipped: CostRun, reference: Path) -> ShortProbe:
    """Return the probe, with tolerances that follow from how the shipped program has just answered it."""
    least = _NARROWER if harness.spec.precision.rounds else _FLOAT32
    trial = max((t for t in harness.trials if t.name in shipped.logits), key=lambda t: t.name == _PROBE)
    ids = trial.probe.token_ids
    probe = ShortProbe.of(
        ids[: trial.prompt],
        ids[trial.prompt : trial.length],
        trial.expected(shipped.same_weights),
        shipped.logits[trial.name],
        least,
    )
    if (image := next((each for each in harness.probes if each.grids), None)) is None:
        return probe
    port = FEATURES[0]
    expected, validated = load_arrays(reference, port)[image.name], shipped.features[image.name][port]
    return replace(probe, tower=TowerAnswer.of(image.grids[0], expected, validated, least))
