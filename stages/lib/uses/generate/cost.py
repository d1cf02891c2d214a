"""Measures what the precision cost, by running the shipped program against the original weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from stages.lib.probes.arrays import ORIGINAL, ROUNDED, ByProbe, load_arrays
from stages.lib.probes.inputs import Passage
from stages.lib.probes.options import ValidateOptions
from stages.lib.probes.statistics import Mean, divergence
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.spans import Features, Span
from stages.lib.targets.inspection import HIDDEN_IN, HIDDEN_OUT, WHOLE, Inspection, Segment
from stages.lib.uses.generate.harness import Harness
from stages.lib.uses.generate.outputs import load_predictions
from stages.lib.uses.generate.rationing import ration
from stages.lib.uses.generate.recording import Recording
from stages.lib.uses.generate.trials import Trial
from stages.progress import Advance

_LOGITS_AT_ONCE = 1 << 25


@dataclass(frozen=True)
class _Scores:
    """Says how far a program's predictions are from the reference's at each token of one text."""

    kind: str
    kl: np.ndarray
    agrees: np.ndarray


@dataclass(frozen=True)
class Cost:
    """Says how far a program's predictions are from those of the original weights. KL is in nats a token."""

    kl: Mean
    top1: Mean
    kl_by_kind: dict[str, float]
    kl_after_images: float | None
    drift: float
    """The KL on the probes that the rounding of the stored weights does not explain."""


class CostRun:
    """Runs the trials and the passages on the program as it is shipped, or on a simulation of its device."""

    def __init__(self, harness: Harness, reference: Path, vocab_size: int, options: ValidateOptions) -> None:
        self._harness, self._reference, self._simulate = harness, reference, options.simulates
        self._step = max(1, _LOGITS_AT_ONCE // (harness.shapes.slots * vocab_size))
        # The host has crossed the boundaries already, and only a binary could cross them differently.
        self.trials = [t for t in harness.trials if options.runs_binary or not t.probe.stops_at_all]
        self.passages: Sequence[Passage] = harness.passages
        if (runs := options.emulated_runs) is not None:
            self.trials, self.passages = ration(
                self.trials, self.passages, runs, harness.shapes.prefill_seq_len
            )
        self._rounded = load_arrays(reference, ROUNDED)
        self._original = self._rounded | load_arrays(reference, ORIGINAL)
        self.same_weights = self._rounded or self._original
        """The reference's logits with the weights that the program has."""
        self.features: dict[str, Features] = {}
        self.logits: ByProbe = {}
        """The trials' logits as the program is shipped. `features` has the tower's outputs."""
        self.runner = ""
        """What `run` ran it on. An inspection that comes later may run elsewhere."""
        self._scores: list[_Scores] = []

    def run(self, segments: Sequence[Segment], advance: Advance) -> Cost:
        """Return the cost. A segment gets the program's own hidden states, so errors add up.

        `advance` counts the trials as one, and each passage, in each segment.
        """
        inspection = Inspection(simulate=True) if self._simulate else None
        self.features = self._harness.encode_images(inspection, Recording())
        logits = self._run(segments, inspection, self.passages, advance)
        self.runner = self._harness.runner
        return self.measure(logits, self.features)

    def run_every_trial(self) -> Cost:
        """Return the cost again, with the trials that an emulator was spared. The passages' figures stay."""
        self.trials = self._harness.trials
        return self.measure(self._run([WHOLE], None, (), lambda _: None), self.features)

    def steered_drift(self, segments: Sequence[Segment]) -> float:
        """Return the drift of the last run, without what follows from its choosing other experts.

        Rounded activations turn a near-tie, and one such token can outweigh all the others. Only an inspected
        program can be steered, so whatever separates that from the shipped one is added.
        """
        steered, unsteered = (
            self._run(segments, Inspection(steer_routers=steer), (), lambda _: None)
            for steer in (True, False)
        )
        apart = Mean.over([divergence(self.logits[name], unsteered[name]) for name in unsteered])
        return self._drift(steered) + apart.value

    def measure(self, logits: ByProbe, features: dict[str, Features]) -> Cost:
        """Return the cost on the passages that have been run, or else on these logits of the trials."""
        self.logits, self.features = logits, features
        original, text, images = self._original, self._text, self._images
        scores = self._scores or [_score_trial(trial, logits, original) for trial in text]
        kinds = dict.fromkeys(each.kind for each in self._scores)
        return Cost(
            kl=_kl(scores),
            top1=Mean.over([each.agrees for each in scores]),
            kl_by_kind={kind: _kl([each for each in scores if each.kind == kind]).value for kind in kinds},
            kl_after_images=_mean_kl(images, logits, original) if images else None,
            drift=self._drift(logits),
        )

    @property
    def _text(self) -> list[Trial]:
        return [trial for trial in self.trials if not trial.probe.grids]

    @property
    def _images(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.probe.grids]

    def _drift(self, logits: ByProbe) -> float:
        """Two roundings may partly cancel, so the program counts as near if it is near to either."""
        groups, references = (self._text, self._images), (self._original, self.same_weights)
        return max(min(_mean_kl(group, logits, each) for each in references) for group in groups if group)

    def _run(
        self,
        segments: Sequence[Segment],
        inspection: Inspection | None,
        passages: Sequence[Passage],
        advance: Advance,
    ) -> ByProbe:
        """Score the passages, and return the trials' logits."""
        harness = self._harness
        given: dict[str, ByProbe] = {}
        for segment in segments:
            recording, is_last = Recording(given), segment.stop is None
            edits = replace(inspection or Inspection(), segment=segment, all_logits=is_last)
            with harness.opened(edits if inspection or segment != WHOLE else None, recording) as sequences:
                logits = harness.run_trials(sequences, self.trials, recording, self.features)
                advance(1)
                for dealt in _deal(passages, sequences.slots):
                    recording.names = {slot: passage.name for slot, passage in dealt.items()}
                    sequences.release_all()
                    spans = {slot: Span(p.token_ids[: sequences.max_length]) for slot, p in dealt.items()}
                    if is_last:
                        self._score(sequences, dealt, spans)
                    else:
                        sequences.extend(spans)
                    advance(len(dealt))
            given = {HIDDEN_IN: recording.recorded().get(HIDDEN_OUT, {})}
        return logits

    def _score(self, sequences: Sequences, passages: dict[int, Passage], spans: dict[int, Span]) -> None:
        """Run the spans a few tokens at a time, so that the logits in memory stay few."""
        expected = {slot: load_predictions(self._reference, passage) for slot, passage in passages.items()}
        pieces: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {slot: [] for slot in spans}
        for start in range(0, max(map(len, spans.values())), self._step):
            some = {slot: span[start : start + self._step] for slot, span in spans.items()}
            for slot, logits in sequences.extend(some, "all").items():
                theirs = expected[slot][start : start + len(logits)]
                pieces[slot].append((theirs.divergence(logits), theirs.agreement(logits)))
        for slot, passage in passages.items():
            self._scores.append(_Scores(passage.kind, *map(np.concatenate, zip(*pieces[slot], strict=True))))


def _deal(passages: Sequence[Passage], slots: int) -> Iterator[dict[int, Passage]]:
    return (dict(enumerate(passages[at : at + slots])) for at in range(0, len(passages), slots))


def _mean_kl(trials: Sequence[Trial], logits: ByProbe, expected: ByProbe) -> float:
    return Mean.over([divergence(logits[trial.name], trial.expected(expected)) for trial in trials]).value


def _score_trial(trial: Trial, logits: ByProbe, original: ByProbe) -> _Scores:
    actual, expected = logits[trial.name], trial.expected(original)
    return _Scores(trial.name, divergence(actual, expected), actual.argmax(-1) == expected.argmax(-1))


def _kl(scores: Sequence[_Scores]) -> Mean:
    """Return the mean KL. An estimate of a divergence that is nearly 0 can fall below it."""
    mean = Mean.over([each.kl for each in scores])
    return Mean(max(mean.value, 0.0), mean.error, mean.tokens)
