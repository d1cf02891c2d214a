"""Runs an ai100 program: on the card where it can, and otherwise on the host."""

from pathlib import Path
from weakref import WeakSet

import numpy as np

from stages.errors import InputError, StageError
from stages.lib.ir.interface import RETAINED, STATES
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.bundle import Part
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.session import Session, Tensors
from stages.lib.targets.ai100 import sdk
from stages.lib.targets.ai100.driver import LoadedProgram, Shape
from stages.lib.targets.ai100.inputs import BINARY
from stages.lib.targets.ai100.placement import Placement

_loaded: WeakSet[LoadedProgram] = WeakSet()
"""This process's programs, which take turns where they share a device."""


def open_session(part: Part, options: RunOptions) -> Session:
    folder = part.folder
    spec = ProgramSpec.read(folder)
    if not (part.binary / BINARY).is_file():
        return _on_host(folder, spec, options, "no QPC was compiled")
    if not (ready := sdk.ready_devices(options.sdk_root)):
        return _on_host(folder, spec, options, "no Cloud AI 100 card is ready")
    placement = Placement.read(folder)
    taken = {number for program in _loaded for number in program.device_ids}
    if not (ids := placement.choose(ready, options.devices(spec.part), taken)):
        return _on_host(folder, spec, options, f"this machine does not have {placement}")
    return CardSession(LoadedProgram(part.binary.absolute(), ids, options.sdk_root), spec)


def _on_host(folder: Path, spec: ProgramSpec, options: RunOptions, reason: str) -> Session:
    if not (folder / spec.graph).is_file():
        raise InputError(
            f"Cannot run {folder}: {reason}, and it came without the weights that the CPU needs."
        )
    from stages.lib.targets.shared.host import HostSession

    session = HostSession(folder, options)
    session.runner += f", not a card: {reason}"
    return session


class CardSession:
    def __init__(self, program: LoadedProgram, spec: ProgramSpec) -> None:
        self.runner = f"Cloud AI 100 (device {', '.join(map(str, program.device_ids))})"
        self._program = program
        self._dtypes = {port.name: port.dtype for port in spec.interface.outputs}
        self._inputs = {binding.name: binding for binding in program.bindings if binding.is_input}
        self._outputs = {binding.name: binding for binding in program.bindings if not binding.is_input}
        self._held = {
            name: np.zeros(program.variants[0][name], binding.dtype)
            for name, binding in self._inputs.items()
            if name + RETAINED in self._outputs and not binding.skippable
        }
        """Retained inputs that the QPC does not let us skip, and that so pass through the host."""
        _loaded.add(program)
        if not self._rivals():
            program.activate()

    def run(self, feeds: Tensors, *, give_state: bool = False) -> dict[str, np.ndarray]:
        if not self._program.active:
            for rival in self._rivals():
                rival.deactivate()
            self._program.activate()
        # The compiler may drop an input of which only the shape is read.
        inputs = self._held | {name: value for name, value in feeds.items() if name in self._inputs}
        shapes = self._variant(inputs)
        wanted = {name: shapes[name] for name in self._outputs if self._is_wanted(name, give_state)}
        results = self._program.run(inputs, wanted)
        self._held = {name: results[name + RETAINED] for name in self._held}
        outputs = {}
        for name, value in results.items():
            if not name.endswith(RETAINED):
                outputs[name] = value.astype(self._dtypes[name])
            elif give_state and name.startswith(STATES):
                outputs[name.removesuffix(RETAINED)] = value
        return outputs

    def close(self) -> None:
        _loaded.discard(self._program)
        self._program.deactivate()

    def _rivals(self) -> list[LoadedProgram]:
        ids = set(self._program.device_ids)
        return [other for other in _loaded if other.active and ids & set(other.device_ids)]

    def _is_wanted(self, name: str, give_state: bool) -> bool:
        if not name.endswith(RETAINED) or not self._outputs[name].skippable:
            return True
        return name.removesuffix(RETAINED) in self._held or (give_state and name.startswith(STATES))

    def _variant(self, inputs: Tensors) -> dict[str, Shape]:
        """The card picks a specialization by the shapes of all buffers, so the outputs' must be right too."""
        for shapes in self._program.variants:
            if all(shapes[name] == value.shape for name, value in inputs.items()):
                return shapes
        given = ", ".join(f"{name} {list(value.shape)}" for name, value in list(inputs.items())[:6])
        raise StageError(f"The QPC was not compiled for these shapes: {given}.")
