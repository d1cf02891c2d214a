"""Checks that a program is right, by running it in float32 against transformers with the same weights."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from stages.errors import UnsupportedError
from stages.lib.ir.interface import FEATURES, FINAL_HIDDEN
from stages.lib.probes.arrays import ORIGINAL, ROUNDED, ByProbe, load_arrays
from stages.lib.probes.statistics import Tolerance, choice_error, relative_error
from stages.lib.runtime.spans import Features
from stages.lib.targets.inspection import HIDDEN_IN, HIDDEN_OUT, WHOLE, Inspection, Segment, router_of
from stages.lib.uses.generate.harness import Harness
from stages.lib.uses.generate.outputs import HEAD_LOGITS, hidden_name, route_names
from stages.lib.uses.generate.recording import Recording
from stages.progress import Advance


class Correctness:
    """Compares the programs with the reference, and keeps what it finds."""

    def __init__(
        self,
        harness: Harness,
        reference: Path,
        segments: Sequence[Segment],
        tolerance: Tolerance,
        *,
        watch_peaks: bool,
    ) -> None:
        self._harness, self._reference, self._watch_peaks = harness, reference, watch_peaks
        self.segments, self.tolerance = segments, tolerance
        self.is_layerwise = WHOLE not in segments
        self.max_error = 0.0
        self.faults: list[str] = []
        self.peaks: dict[str, float] = {}
        """Each layer's largest activation, in the order of the layers."""
        self.near_ties = 0
        self.has_checked_head = False
        self.experts: dict[int, tuple[int, int]] = {}
        """The number of experts that were reached, and the number of all, in each layer that routes."""
        self.logits: ByProbe = {}
        self.features: dict[str, Features] = {}

    def check(self, advance: Advance) -> None:
        """Compare the tower, and then each segment up to the first that is at fault."""
        self.features = self._check_tower()
        for segment in self.segments:
            if not self.faults:
                self._check_segment(segment)
                advance(1)

    def _check_tower(self) -> dict[str, Features]:
        recording = Recording()
        features = self._harness.encode_images(
            Inspection(exact=True, record_peaks=self._watch_peaks), recording
        )
        self.peaks |= {
            f"layer {layer} of the vision tower": peak for layer, peak in sorted(recording.peaks.items())
        }
        for port in FEATURES:
            for probe, expected in load_arrays(self._reference, port).items():
                self._compare(f"The vision tower's {port}", probe, features[probe][port], expected)
        return features

    def _check_segment(self, segment: Segment) -> None:
        recording = Recording()
        if segment.start is not None:
            recording.given[HIDDEN_IN] = load_arrays(self._reference, hidden_name(segment.start))
        expected = self._expected(segment)
        inspection = Inspection(
            exact=True, steer_routers=True, record_peaks=self._watch_peaks, segment=segment
        )
        with self._harness.opened(inspection, recording) as sequences:
            self.logits = self._harness.run_trials(sequences, self._harness.trials, recording, self.features)
        self.peaks |= {f"layer {layer}": peak for layer, peak in sorted(recording.peaks.items())}
        recorded = recording.recorded()
        hidden = recorded.pop(FINAL_HIDDEN, None)
        if segment.stop is None:
            for trial in self._harness.trials:
                actual = self.logits[trial.name]
                self._compare("The logits", trial.name, actual, trial.expected(expected), trial.stops)
        else:
            for probe, actual in recorded.pop(HIDDEN_OUT).items():
                self._compare(f"The outputs of {segment}", probe, actual, expected[probe][: len(actual)])
        for port in sorted(recorded, key=router_of):
            self._check_routes(*router_of(port), recorded[port])
        if hidden and not self.faults:
            self._check_head(hidden)

    def _check_head(self, hidden: ByProbe) -> None:
        """Compare the draft head, on the hidden states that the program itself gives it."""
        for name, expected in load_arrays(self._reference, HEAD_LOGITS).items():
            if name in hidden:
                rows = hidden[name][: len(expected)]
                probe = next(each for each in self._harness.probes if each.name == name)
                actual, expected = self._harness.head_logits(probe.token_ids[1:], rows), expected[: len(rows)]
                # Its router is not steered. A near-tie there moves one token's logits, and no other's.
                order = np.argsort(relative_error(actual, expected))
                kept = np.sort(order[:-1] if self.experts and len(order) > 1 else order)
                self._compare("The draft head's logits", name, actual[kept], expected[kept], kept.tolist())
                self.has_checked_head = True

    def _expected(self, segment: Segment) -> ByProbe:
        """Return what transformers gave at the segment's end, with the exported weights."""
        if segment.stop is None:
            return load_arrays(self._reference, ROUNDED) or load_arrays(self._reference, ORIGINAL)
        if not (hidden := load_arrays(self._reference, hidden_name(segment.stop))):
            raise UnsupportedError(
                "This model's layers pass on more than one hidden state for each token, so it cannot be "
                "validated one layer at a time. Set validate.layerwise=false on a machine that holds it, or "
                "until=compile."
            )
        return hidden

    def _compare(
        self, what: str, probe: str, actual: np.ndarray, expected: np.ndarray, positions: Sequence[int] = ()
    ) -> None:
        errors = relative_error(actual, expected).reshape(-1, actual.shape[-2]).max(0)
        self.max_error = max(self.max_error, float(errors.max()))
        if (wrong := np.flatnonzero(self.tolerance.is_exceeded_by(errors))).size:
            worst = errors.max()
            how = (
                f"differ from transformers' by {worst:.2g} of their size"
                if worst < np.inf
                else "are not finite"
            )
            first = positions[wrong[0]] if positions else wrong[0]
            self.faults.append(f"{what} {how}, from token {first} of the probe {probe!r} on")

    def _check_routes(self, layer: int, number: int, choices: ByProbe) -> None:
        chosen, scores = (load_arrays(self._reference, name) for name in route_names(layer, number))
        reached: set[int] = set()
        is_indexer = any((each < 0).any() for each in chosen.values())
        kind = "earlier tokens" if is_indexer else "experts"
        for probe, own in choices.items():
            theirs, rated = chosen[probe][: len(own)], scores[probe][: len(own)]
            own = own.reshape(*theirs.shape[:-1], -1)[..., : theirs.shape[-1]]
            own = np.where(theirs < 0, -1, own)
            differs = (np.sort(own) != np.sort(theirs)).any(-1)
            is_wrong = self.tolerance.is_exceeded_by(np.where(differs, choice_error(own, theirs, rated), 0))
            self.near_ties += int((differs & ~is_wrong).sum())
            if (wrong := np.argwhere(is_wrong)).size:
                self.faults.append(
                    f"Layer {layer} chose other {kind} than transformers, with no near-tie, "
                    f"for token {wrong[0, 0]} of the probe {probe!r}"
                )
            reached.update(theirs.ravel().tolist())
        if not is_indexer:
            # A router that first picks groups of experts picks the experts themselves last.
            self.experts[layer] = (len(reached), rated.shape[-1])
