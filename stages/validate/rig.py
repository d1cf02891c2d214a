"""A model's programs, set up to run the trials: as they are shipped, or as an edited copy on the host."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path

import onnx_ir as ir

from stages.compile.spec import ProgramSpec
from stages.reference.outputs import ByProbe, ReferenceIndex
from stages.reference.probes import probe_pixels
from stages.runtime.decoder import Decoder, compiled_grids, encode_image
from stages.runtime.host import HostSession
from stages.runtime.options import RunOptions
from stages.runtime.rows import Features, join_features
from stages.runtime.session import Session
from stages.targets import target_module
from stages.validate.tap import Tap, Wiring
from stages.validate.trials import fit_trials, rounds, run_round

Edit = Callable[[ir.Model], None]


class Rig:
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

    def see(self, edit: Edit | None, wiring: Wiring) -> dict[str, Features]:
        """The tower's outputs for each probe that has images."""
        if "vision" not in self._programs:
            return {}
        spec, features = self._specs["vision"], {}
        assert spec.interface.vision is not None
        with closing(self._open("vision", edit, wiring)) as session:
            for probe in self.probes:
                images = zip(probe_pixels(probe, spec.interface.vision), probe.grids, strict=True)
                if encoded := [encode_image(session, spec, *image) for image in images]:
                    features[probe.name] = join_features(encoded)
        return features

    def read(self, edit: Edit | None, wiring: Wiring, features: Mapping[str, Features]) -> ByProbe:
        """Each trial's logits. The same sessions take one round after another, with no reset between."""
        logits: ByProbe = {}
        with ExitStack() as stack:
            sessions = [stack.enter_context(closing(self._open(part, edit, wiring))) for part in self._parts]
            decoder, self.runner = Decoder(self.spec, sessions[0], sessions[-1]), sessions[-1].runner
            for wiring.trials in self.rounds:
                logits |= run_round(decoder, wiring.trials, features, self.spec.interface.vision)
        return logits

    def _open(self, part: str, edit: Edit | None, wiring: Wiring) -> Session:
        folder, spec = self._programs[part], self._specs[part]
        if edit is None:
            session: Session = target_module(spec.target, "session").open_session(folder, self._options)
            return session
        model = ir.load(folder / spec.graph)
        edit(model)
        return Tap(HostSession(folder, self._options, ir.to_proto(model).SerializeToString()), wiring)
