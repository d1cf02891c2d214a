"""Runs the trials on a model's programs, either as they are shipped or under an inspection."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.probes.arrays import ByProbe, load_arrays
from stages.lib.probes.inputs import probe_pixels
from stages.lib.probes.options import ValidateOptions
from stages.lib.runtime.bundle import Bundle
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.session import Session
from stages.lib.runtime.spans import Features, Span, join_features
from stages.lib.runtime.vision.tower import compiled_grids, encode_image
from stages.lib.targets import find_target
from stages.lib.targets.inspection import Inspection, router_of
from stages.lib.uses.generate.outputs import ReferenceIndex, route_names
from stages.lib.uses.generate.recording import Recording, RecordingSession
from stages.lib.uses.generate.trials import Trial, fit_trials, rounds, run_round

_HEAD_CHUNK = 10
"""The draft head takes its probe in several runs, so that it reads its own keys and values back."""


class Harness:
    """Holds a model's programs and the trials that fit them. An inspection of None means as shipped."""

    def __init__(self, bundle: Bundle, reference: Path, options: ValidateOptions) -> None:
        self._programs, self._reference, self._options = bundle.programs, reference, options.run
        self._target = find_target(options.target)
        self._language = [spec.resized(None, options.run.slots) for spec in bundle.stateful_specs]
        self._tower, self.head_spec = bundle.tower_spec, bundle.head_spec
        self.spec, self.decode_spec = self._language[0], self._language[-1]
        assert self.spec.shapes is not None
        self.shapes = self.spec.shapes
        index = ReferenceIndex.read(reference)
        self.probes, self.passages = index.probes, index.passages
        longest_run = self.shapes.prefill_seq_len if self.spec.static_shapes else self.shapes.ctx_len
        fitting = fit_trials(self.probes, self.shapes.ctx_len)
        self.trials = [each for each in fitting if each.together(self.spec.interface.vision) <= longest_run]
        self.reach = max(trial.length for trial in self.trials)
        """The most tokens that any trial gives a slot."""
        self.rounds = rounds(self.trials, self.shapes.slots)
        self.grids = set(compiled_grids(self._tower)) if self._tower else set()
        self.runner = ""
        """What ran the language half last."""
        self.is_paged = False
        """Whether its state was then in pages."""
        self.computes_as_shipped = True
        """Whether every inspection so far has kept the shipped program's arithmetic."""
        self.notes: list[str] = []
        """What the target said of the programs that it opened, each sentence once."""

    def encode_images(self, inspection: Inspection | None, recording: Recording) -> dict[str, Features]:
        """Return the tower's outputs for each probe that has images."""
        if self._tower is None:
            return {}
        spec, features = self._tower, {}
        assert spec.interface.vision is not None
        with closing(self._open(spec, inspection, recording)) as session:
            self.runner = session.runner  # A fault in the tower ends validation, and is held against this.
            for probe in self.probes:
                images = zip(probe_pixels(probe, spec.interface.vision), probe.grids, strict=True)
                if encoded := [encode_image(session, spec, *image) for image in images]:
                    features[probe.name] = join_features(encoded)
        return features

    @contextmanager
    def opened(self, inspection: Inspection | None, recording: Recording) -> Iterator[Sequences]:
        """Open the language half, for as long as the context lasts."""
        with ExitStack() as stack:
            sessions = [
                stack.enter_context(closing(self._open(spec, inspection, recording)))
                for spec in self._language
            ]
            spec, self.runner = self.spec, sessions[-1].runner
            if isinstance(sessions[0], RecordingSession) and sessions[0].added_inputs:
                inputs = (*spec.interface.inputs, *sessions[0].added_inputs)
                spec = replace(spec, interface=replace(spec.interface, inputs=inputs))
            sequences = Sequences(spec, sessions[0], sessions[-1])
            self.is_paged = sequences.is_paged
            yield sequences

    def head_logits(self, token_ids: Sequence[int], hidden: np.ndarray) -> np.ndarray:
        """Run the draft head in float32 on tokens, each with the model's hidden state for the one before."""
        spec = self.head_spec or self.decode_spec.draft_head
        files = replace(self._programs[spec.part.name], is_draft_head=True)
        with closing(
            self._target.open_inspected(files, self._options, Inspection(exact=True)).session
        ) as session:
            sequences, logits = Sequences(spec, session, session), []
            step = min(_HEAD_CHUNK, sequences.chunk_length)
            for start in range(0, len(hidden), step):
                rows = hidden[start : start + step]
                span = Span(token_ids[start : start + len(rows)], hidden=rows)
                logits.append(sequences.extend({0: span}, "all")[0].copy())
        return np.concatenate(logits)

    def run_trials(
        self,
        sequences: Sequences,
        trials: Sequence[Trial],
        recording: Recording,
        features: Mapping[str, Features],
    ) -> ByProbe:
        """Return each trial's logits. The same sessions take one round after another, with no reset."""
        logits: ByProbe = {}
        for dealt in rounds(trials, self.shapes.slots):
            recording.names = {slot: trial.name for slot, trial in dealt.items()}
            logits |= run_round(sequences, dealt, features, self.spec.interface.vision)
        return logits

    def _open(self, spec: ProgramSpec, inspection: Inspection | None, recording: Recording) -> Session:
        files = self._programs[spec.part.name]
        if inspection is None:
            return self._target.open_session(files, self._options)
        opened = self._target.open_inspected(files, self._options, inspection)
        self.computes_as_shipped &= opened.computes_as_shipped
        self.notes += [note for note in opened.notes if note not in self.notes]
        for port in opened.forced_ports:
            recording.given[port] = load_arrays(self._reference, route_names(*router_of(port))[0])
        return RecordingSession(opened.session, recording, opened.added_inputs)
