"""A model's programs, set up to run the trials: as they are shipped, or as an edited copy on the host."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path

import onnx_ir as ir

from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.probes.inputs import probe_pixels
from stages.lib.probes.outputs import ByProbe, ReferenceIndex
from stages.lib.runtime.bundle import Part
from stages.lib.runtime.decoder import Decoder, compiled_grids, encode_image
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.rows import Features, join_features
from stages.lib.runtime.session import Session
from stages.lib.targets import open_session
from stages.lib.targets.shared.host import HostSession
from stages.validate.recording import Recording, RecordingSession
from stages.validate.trials import fit_trials, rounds, run_round

Edit = Callable[[ir.Model], None]


class Harness:
    def __init__(self, programs: Mapping[str, Path], reference: ReferenceIndex, options: RunOptions) -> None:
        self._programs, self._options = programs, options
        self._specs = {part: ProgramSpec.read(folder) for part, folder in programs.items()}
        self._parts = ("lang",) if "lang" in programs else ("prefill", "decode")
        self.spec = self._specs[self._parts[0]]
        assert self.spec.shapes is not None
        self.shapes = self.spec.shapes
        self.probes = reference.probes
        self.trials = fit_trials(reference.probes, self.shapes.ctx_len)
        self.rounds = rounds(self.trials, self.shapes.slots)
        self.grids = set(compiled_grids(self._specs["vision"])) if "vision" in programs else set()
        self.runner = ""
        """What ran the language half last."""

    def see(self, edit: Edit | None, recording: Recording) -> dict[str, Features]:
        """The tower's outputs for each probe that has images."""
        if "vision" not in self._programs:
            return {}
        spec, features = self._specs["vision"], {}
        assert spec.interface.vision is not None
        with closing(self._open("vision", edit, recording)) as session:
            for probe in self.probes:
                images = zip(probe_pixels(probe, spec.interface.vision), probe.grids, strict=True)
                if encoded := [encode_image(session, spec, *image) for image in images]:
                    features[probe.name] = join_features(encoded)
        return features

    def read(self, edit: Edit | None, recording: Recording, features: Mapping[str, Features]) -> ByProbe:
        """Each trial's logits. The same sessions take one round after another, with no reset between."""
        logits: ByProbe = {}
        with ExitStack() as stack:
            sessions = [
                stack.enter_context(closing(self._open(part, edit, recording))) for part in self._parts
            ]
            decoder, self.runner = Decoder(self.spec, sessions[0], sessions[-1]), sessions[-1].runner
            for recording.trials in self.rounds:
                logits |= run_round(decoder, recording.trials, features, self.spec.interface.vision)
        return logits

    def _open(self, part: str, edit: Edit | None, recording: Recording) -> Session:
        folder, spec = self._programs[part], self._specs[part]
        if edit is None:
            return open_session(Part.at(folder), self._options)
        model = ir.load(folder / spec.graph)
        edit(model)
        return RecordingSession(
            HostSession(folder, self._options, ir.to_proto(model).SerializeToString()), recording
        )
