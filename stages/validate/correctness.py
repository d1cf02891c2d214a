"""Is the program right? It runs in float32, against transformers with the same rounded weights."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from stages.lib.probes.outputs import ORIGINAL, ROUNDED, ByProbe, hidden_name, load_arrays, route_names
from stages.lib.runtime.decoder import FEATURES
from stages.lib.runtime.rows import Features
from stages.progress import Advance
from stages.validate import instruments
from stages.validate.harness import Harness
from stages.validate.measures import TOLERANCE, is_near_tie, relative_error
from stages.validate.recording import Recording
from stages.validate.segments import HIDDEN_IN, HIDDEN_OUT, Segment


class Correctness:
    def __init__(self, harness: Harness, reference: Path, *, watch_peaks: bool) -> None:
        self._harness, self._reference, self._watch_peaks = harness, reference, watch_peaks
        self.max_error = 0.0
        self.faults: list[str] = []
        self.peaks: dict[str, float] = {}
        """Each layer's largest activation, in the order of the layers."""
        self.near_ties = 0
        self.experts: dict[int, tuple[int, int]] = {}
        """For each layer that routes, how many experts were reached, of how many."""
        self.widened = False
        self.logits: ByProbe = {}

    def check(self, segments: Sequence[Segment], advance: Advance) -> None:
        features = self._check_tower()
        for segment in segments:
            if not self.faults:
                self._check_segment(segment, features)
                advance(1)

    def _check_tower(self) -> dict[str, Features]:
        recording = Recording()
        features = self._harness.see(self._watch, recording)
        self.peaks |= {
            f"layer {layer} of the vision tower": peak for layer, peak in sorted(recording.peaks.items())
        }
        for port in FEATURES:
            for probe, expected in load_arrays(self._reference, port).items():
                self._compare(f"The vision tower's {port}", probe, features[probe][port], expected)
        return features

    def _check_segment(self, segment: Segment, features: dict[str, Features]) -> None:
        recording = Recording()
        if segment.start is not None:
            recording.given[HIDDEN_IN] = load_arrays(self._reference, hidden_name(segment.start))
        self.logits = self._harness.read(partial(self._edit, segment, recording), recording, features)
        self.peaks |= {f"layer {layer}": peak for layer, peak in sorted(recording.peaks.items())}
        recorded = recording.recorded()
        if segment.stop is None:
            expected = load_arrays(self._reference, ROUNDED) or load_arrays(self._reference, ORIGINAL)
            for trial in self._harness.trials:
                actual = self.logits[trial.name]
                self._compare("The logits", trial.name, actual, trial.expected(expected), trial.prompt - 1)
        else:
            expected = load_arrays(self._reference, hidden_name(segment.stop))
            for probe, actual in recorded.pop(HIDDEN_OUT).items():
                self._compare(f"The outputs of {segment}", probe, actual, expected[probe][: len(actual)])
        for port in sorted(recorded, key=_route):
            self._check_routes(*_route(port), recorded[port])

    def _edit(self, segment: Segment, recording: Recording, model: ir.Model) -> None:
        self.widened |= instruments.widen_activations(model)
        instruments.steer_routers(model)
        self._watch(model)
        segment.cut(model)
        for port in (str(value.name) for value in model.graph.inputs):
            if port.startswith(instruments.FORCED):
                recording.given[port] = load_arrays(self._reference, route_names(*_route(port))[0])

    def _watch(self, model: ir.Model) -> None:
        if self._watch_peaks:
            instruments.record_peaks(model)

    def _compare(
        self, what: str, probe: str, actual: np.ndarray, expected: np.ndarray, first: int = 0
    ) -> None:
        errors = relative_error(actual, expected).reshape(-1, actual.shape[-2]).max(0)
        self.max_error = max(self.max_error, float(errors.max()))
        if (wrong := np.flatnonzero(errors > TOLERANCE)).size:
            worst = errors.max()
            how = (
                f"differ from transformers' by {worst:.2g} of their size"
                if worst < np.inf
                else "are not finite"
            )
            self.faults.append(f"{what} {how}, from token {first + wrong[0]} of the probe {probe!r} on")

    def _check_routes(self, layer: int, number: int, choices: ByProbe) -> None:
        chosen, scores = (load_arrays(self._reference, name) for name in route_names(layer, number))
        reached: set[int] = set()
        for probe, own in choices.items():
            theirs, rated = chosen[probe][: len(own)], scores[probe][: len(own)]
            own = own.reshape(theirs.shape)
            differs = (np.sort(own) != np.sort(theirs)).any(-1)
            excused = is_near_tie(own, theirs, rated)
            self.near_ties += int((differs & excused).sum())
            if (wrong := np.argwhere(differs & ~excused)).size:
                self.faults.append(
                    f"Layer {layer} chose other experts than transformers, with no near-tie, "
                    f"for token {wrong[0, 0]} of the probe {probe!r}"
                )
            reached.update(theirs.ravel().tolist())
            # A router that first picks groups of experts picks the experts themselves last.
            self.experts[layer] = (len(reached), rated.shape[-1])


def _route(port: str) -> tuple[int, int]:
    _, layer, number = port.split(".")
    return int(layer), int(number)
