"""Runs a program's binaries, on the NPU or on the emulator. The state lies on the host between runs."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from stages.errors import InputError, StageError
from stages.lib.ir.interface import NUM_LOGITS, RETAINED
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.bundle import PartFiles
from stages.lib.runtime.forks import HomeProcess
from stages.lib.runtime.session import Tensors
from stages.lib.targets.hexagon import installation
from stages.lib.targets.hexagon.layout import HOST_FOLDER, Layout, Variant
from stages.lib.targets.hexagon.provider import load_binary


class BinarySession:
    """A session that runs the pieces of whichever variant has the shapes that it is fed."""

    state_on_host = True

    def __init__(self, part: PartFiles) -> None:
        installation.compiler_version()
        self.runner, self._home = installation.runner(), HomeProcess()
        interface, layout = ProgramSpec.read(part.folder).interface, Layout.read(part.binary)
        self._variants, self._pieces = layout.variants, _load(part.binary, layout)
        self._inputs = {
            name: [port.name for port in each.get_inputs()] for name, each in self._pieces.items()
        }
        self._shaped = [port for port in interface.inputs if not port.state and port.shape]
        self._results = [port.name for port in interface.outputs if not port.name.endswith(RETAINED)]
        self._kept = {
            port.name: np.zeros(
                port.sized(layout.variants[0].symbols), "float16" if port.state else port.dtype
            )
            for port in interface.inputs
            if port.name + RETAINED in interface.names
        }
        """The states, and the image features as they were last fed."""

    def run(self, feeds: Tensors, *, fetch_state: bool = False) -> dict[str, np.ndarray]:
        self._home.check()
        variant, tensors = self._variant(feeds), self._kept | dict(feeds)
        for piece in variant.pieces:
            tensors |= self._run(piece, tensors)
        if variant.all_logits and (count := int(feeds.get(NUM_LOGITS, 1))) > 1:
            tensors["logits"] = self._run(variant.all_logits, tensors)["logits"][:, -count:]
        self._kept = {name: tensors.get(name + RETAINED, tensors[name]) for name in self._kept}
        return {name: tensors[name] for name in self._results}

    def read_state(self, names: Collection[str]) -> Tensors:
        return {name: self._kept[name] for name in names}

    def write_state(self, states: Tensors) -> None:
        for name, value in states.items():
            if value is not self._kept[name]:
                self._kept[name][...] = value

    def forget_state(self) -> None:
        """Do nothing, since it costs the host nothing to preserve its states."""

    def close(self) -> None:
        self._pieces, self._kept = {}, {}

    def _variant(self, feeds: Tensors) -> Variant:
        fed = [port for port in self._shaped if port.name in feeds]
        for variant in self._variants:
            if all(port.sized(variant.symbols) == feeds[port.name].shape for port in fed):
                return variant
        shapes = ", ".join(f"{port.name} {list(feeds[port.name].shape)}" for port in fed)
        raise InputError(f"The program was not compiled for {shapes}. Build it with those sizes.")

    def _run(self, piece: str, tensors: Tensors) -> dict[str, np.ndarray]:
        session = self._pieces[piece]
        try:
            values = session.run(None, {name: tensors[name] for name in self._inputs[piece]})
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise StageError(
                f"The piece {piece} failed on {self.runner}. {error} If the NPU was reset, load the program "
                "again."
            ) from error
        return {port.name: value for port, value in zip(session.get_outputs(), values, strict=True)}


def _load(folder: Path, layout: Layout) -> dict[str, Any]:
    """Return a session for each piece. The emulator cannot load a binary whose graphs share weights."""
    binaries: list[list[Path]] = []
    for names in layout.binaries:
        if installation.has_npu() or len(names) == 1:
            binaries.append([folder / f"{name}.onnx" for name in names])
        elif (folder / HOST_FOLDER).is_dir():
            binaries += [[folder / HOST_FOLDER / f"{name}.onnx"] for name in names]
        else:
            raise InputError(
                "This machine has no NPU, and the program was built without binaries for the emulator. "
                "Run it on the chip, or build it with hw.host_binaries=true."
            )
    try:
        return {
            path.stem: session
            for pieces in binaries
            for path, session in zip(pieces, load_binary(pieces, layout.provider_options), strict=True)
        }
    except Exception as error:
        raise StageError(
            f"The binaries in {folder} do not load on {installation.runner()}. {error} They need the hw.chip "
            f"that they were built for, and a {installation.PACKAGE} no older than the one that built them."
        ) from error
