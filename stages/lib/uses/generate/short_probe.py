"""A program carries a short probe with the reference's answers, so that it can be checked where it runs.

Validation needs transformers and the checkpoint. This check needs neither, and takes a dozen runs.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from stages.lib.ir.interface import FEATURES
from stages.lib.probes.inputs import Grid, seeded_pixels
from stages.lib.probes.statistics import log_softmax, relative_error
from stages.lib.runtime.bundle import PROBE_FILE
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.program import Program
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.spans import Span
from stages.lib.runtime.vision.tower import encode_image
from stages.lib.targets import open_session
from stages.records import Record

ANSWERS = 12
"""A probe has the answer after its prompt, and after each decode step up to this many."""
_LIKELIEST = 16
_FEATURES = 128
_MARGIN = 3
"""Another runner rounds in its own way, so it may be some times further off than the validated one."""
_LARGEST_TOLERANCE = 0.4
"""Answers that have nothing to do with the reference's are off by 0.6 or more."""


@dataclass(frozen=True)
class Answer:
    """Holds the reference's likeliest tokens at one position."""

    token_ids: tuple[int, ...]
    log_probabilities: tuple[float, ...]
    lead: float
    """How far the largest logit lies above the mean. Errors are measured as a share of it."""

    @classmethod
    def of(cls, logits: np.ndarray) -> Self:
        ids = np.argsort(logits)[: -_LIKELIEST - 1 : -1]
        lead = max(float(logits.max() - logits.mean()), float(np.finfo(np.float32).eps))
        return cls(tuple(ids.tolist()), tuple(log_softmax(logits)[ids].tolist()), lead)

    def error(self, logits: np.ndarray) -> float:
        """Return the root mean square of the differences in log-probability, as a share of the lead."""
        if not np.isfinite(logits).all():
            return np.inf
        differences = log_softmax(logits)[list(self.token_ids)] - self.log_probabilities
        return float(np.sqrt(np.square(differences).mean())) / self.lead


@dataclass(frozen=True)
class TowerAnswer:
    """Holds a sample of the reference's features for the seeded image of one size."""

    grid: Grid
    features: tuple[float, ...]
    tolerance: float

    @classmethod
    def of(cls, grid: Grid, expected: np.ndarray, validated: np.ndarray, least_tolerance: float) -> Self:
        """Take the features of the reference, and those of the program on the runner that was validated."""
        answer = cls(grid, tuple(_sample(expected).tolist()), least_tolerance)
        return replace(answer, tolerance=_tolerance(answer.error(validated), least_tolerance))

    def error(self, features: np.ndarray) -> float:
        if not np.isfinite(features).all():
            return np.inf
        return float(relative_error(_sample(features), np.array(self.features)))


@dataclass(frozen=True)
class ShortProbe(Record):
    """Holds a prompt, the tokens that follow it, and what the reference predicts from the prompt's end on."""

    FILE = PROBE_FILE
    FORMAT = 3

    prompt: tuple[int, ...]
    steps: tuple[int, ...]
    answers: tuple[Answer, ...]
    tolerance: float
    tower: TowerAnswer | None = None
    adapters: tuple["ShortProbe", ...] = ()
    """A probe of each of the program's adapters."""

    @classmethod
    def of(
        cls,
        prompt: Sequence[int],
        steps: Sequence[int],
        expected: np.ndarray,
        validated: np.ndarray,
        least_tolerance: float,
    ) -> Self:
        """Take the logits of the reference, and those of the program on the runner that was validated."""
        answers = tuple(map(Answer.of, expected[:ANSWERS]))
        probe = cls(tuple(prompt), tuple(steps[: ANSWERS - 1]), answers, least_tolerance)
        return replace(probe, tolerance=_tolerance(probe.error(validated[:ANSWERS]), least_tolerance))

    def error(self, logits: Sequence[np.ndarray] | np.ndarray) -> float:
        """Return the median error, since a router's near-tie can move one answer as much as a fault does."""
        errors = [answer.error(row) for answer, row in zip(self.answers, logits, strict=True)]
        return np.inf if np.inf in errors else float(np.median(errors))

    def run(self, sequences: Sequences, adapter: int = 0) -> list[np.ndarray]:
        """Return a program's logits for each answer. Its slots are left empty."""
        spans = [Span(np.array(ids), adapter=adapter) for ids in (self.prompt, *([t] for t in self.steps))]
        slot = sequences.slots - 1
        try:
            return [sequences.extend({slot: span})[slot][-1].copy() for span in spans]
        finally:
            sequences.release_all()


def check_program(path: Path, program: Program, options: RunOptions) -> str:
    """Run the probe that is stored at the path. Return a sentence on what is wrong, or an empty text."""
    probe = ShortProbe.read_file(path)
    if (needed := len(probe.prompt) + len(probe.steps) + 1) <= program.ctx_len:
        return _fault(probe, program, options)
    options = replace(options, ctx_len=needed, slots=1, state_memory=None, speculation="off")
    with Program(program.bundle, partial(open_session, options=options), options=options) as longer:
        return _fault(probe, longer, options)


def _fault(probe: ShortProbe, program: Program, options: RunOptions) -> str:
    bundle = program.bundle
    errors = {"answers": (probe.error(probe.run(program.sequences)), probe.tolerance)}
    for number, (name, own) in enumerate(zip(program.adapters, probe.adapters, strict=True), 1):
        errors[f"answers with the adapter {name}"] = (
            own.error(own.run(program.sequences, number)),
            own.tolerance,
        )
    if (tower := probe.tower) and (spec := bundle.tower_spec):
        assert spec.interface.vision is not None
        with closing(open_session(bundle.programs[spec.part.name], options)) as session:
            features = encode_image(
                session, spec, seeded_pixels(tower.grid, spec.interface.vision), tower.grid
            )
        errors["image features"] = tower.error(features[FEATURES[0]]), tower.tolerance
    for what, (error, tolerance) in errors.items():
        if error == np.inf:
            return f"Its {what} on a short probe are not finite."
        if error > tolerance:
            return f"Its {what} on a short probe are {error:.2g} from transformers', past {tolerance:.2g}."
    return ""


def _sample(features: np.ndarray) -> np.ndarray:
    return features.ravel()[np.linspace(0, features.size - 1, _FEATURES, dtype=int)]


def _tolerance(validated_error: float, least: float) -> float:
    """Return the error that any runner is allowed. It always admits the runner that was validated."""
    return max(least, min(_MARGIN * validated_error, _LARGEST_TOLERANCE), 1.1 * validated_error)
