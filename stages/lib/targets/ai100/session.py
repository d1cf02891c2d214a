"""Runs an ai100 program: on the card where it can, and otherwise on the host."""

import os
from collections.abc import Callable, Collection
from fractions import Fraction
from functools import partial
from pathlib import Path
from threading import RLock
from typing import Any
from weakref import WeakSet

import numpy as np

from stages.errors import InputError, StageError
from stages.lib.ir.interface import PADDING, RETAINED, WEIGHTS_FILE
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.bundle import PartFiles
from stages.lib.runtime.forks import HomeProcess, never_freed_in_forks
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.session import Session, Tensors
from stages.lib.targets.ai100.compiler.inputs import BINARY, host_graph
from stages.lib.targets.ai100.device import sdk
from stages.lib.targets.ai100.device.driver import LoadedProgram, Shape, StartedRun
from stages.lib.targets.ai100.device.placement import Placement
from stages.lib.targets.ai100.sampling.ports import NEXT_TOKENS

_WHOLE = Fraction(1)
_loaded: WeakSet["CardSession"] = WeakSet()
"""This process's sessions on cards, which take turns on a device that has too few cores for them all."""
_changing_turns = RLock()
"""This is held to change which sessions are loaded or active, since each program has a thread of its own."""


def _forget_the_parents_sessions() -> None:
    global _changing_turns
    _loaded.clear()
    _changing_turns = RLock()


os.register_at_fork(after_in_child=_forget_the_parents_sessions)


def open_session(part: PartFiles, options: RunOptions) -> Session:
    """Open the program on a card if it has a QPC and the devices are there, or else on the host."""
    folder = part.folder
    spec = ProgramSpec.read(folder)
    if not (part.binary / BINARY).is_file():
        return _on_host(folder, spec, options, "no QPC was compiled")
    placement = Placement.read(folder)
    if not (ready := sdk.ready_devices(options.sdk_root, placement.chip)):
        return _on_host(folder, spec, options, f"no {sdk.CHIP_NAMES[placement.chip]} card is ready")
    with _changing_turns:
        taken = {number for session in _loaded for number in session.device_ids}
    if not (ids := placement.choose(ready, options.devices(spec.part.name), taken)):
        return _on_host(folder, spec, options, f"this machine does not have {placement}")
    share = Fraction(placement.num_cores, min(device.cores for device in ready if device.id in ids))
    program = LoadedProgram(part.binary.absolute(), ids, options.sdk_root, placement)
    return card_session(program, spec, share)


def card_session(program: LoadedProgram, spec: ProgramSpec, share: Fraction = _WHOLE) -> "CardSession":
    from stages.lib.targets.ai100.sampling.session import SamplingSession

    return (SamplingSession if NEXT_TOKENS in program.variants[0] else CardSession)(program, spec, share)


def _on_host(folder: Path, spec: ProgramSpec, options: RunOptions, reason: str) -> Session:
    if not (folder.parent / WEIGHTS_FILE).is_file():
        raise InputError(
            f"Cannot run {folder}: {reason}, and it came without the weights that the CPU needs."
        )
    from stages.lib.targets.shared.host import HostSession

    session = HostSession(folder, options, (folder / host_graph(folder)).read_bytes())
    session.runner += f", not a card: {reason}"
    return session


class CardSession:
    """A session whose states stay on the device, and cross the bus only as buffers of a run."""

    state_on_host = False

    def __init__(self, program: LoadedProgram, spec: ProgramSpec, share: Fraction = _WHOLE) -> None:
        """`share` is the part of each device's cores that the program takes."""
        self._share = share
        self.runner = f"{sdk.CHIP_NAMES[program.chip]} (device {', '.join(map(str, program.device_ids))})"
        self.device_ids, self.runs_in_flight = program.device_ids, program.runs_in_flight
        self._program, self._home = never_freed_in_forks(program), HomeProcess()
        self._dtypes = {port.name: port.dtype for port in spec.interface.outputs}
        self._states = [port.name for port in spec.interface.states]
        self._inputs = {binding.name: binding for binding in program.bindings if binding.is_input}
        self._outputs = {binding.name: binding for binding in program.bindings if not binding.is_input}
        self._unskippable = [
            name
            for name, binding in self._inputs.items()
            if name + RETAINED in self._outputs and not binding.skippable
        ]
        """The retained inputs that the QPC wants in every run, and that so pass through the host."""
        self._unsent = {
            name: np.zeros(program.variants[0][name], self._inputs[name].dtype) for name in self._unskippable
        }
        """The retained inputs that the next run must send."""
        self._fetched: dict[str, np.ndarray] = {}
        """The retained outputs that the last run brought back, by the names of their inputs."""
        self._state_matters = False
        self._in_use = RLock()
        """While this is held, no rival takes the device. An active session waits for no other lock."""
        with _changing_turns:
            _loaded.add(self)
            if not self._rivals():
                program.activate()

    def run(self, feeds: Tensors, **options: Any) -> dict[str, np.ndarray]:
        return self.start(feeds, **options)()

    def start(self, feeds: Tensors, *, fetch_state: bool = False) -> Callable[[], dict[str, np.ndarray]]:
        self._home.check()
        with self._in_use:
            self._state_matters = True
            return partial(self._finish, self._start(feeds, self._states if fetch_state else ()))

    def read_state(self, names: Collection[str]) -> Tensors:
        """Return the named states. Those that are not on the host yet are fetched by a run of padding."""
        self._home.check()
        with self._in_use:
            if any(name not in self._fetched and name not in self._unsent for name in names):
                self._start(self._padding(), names)
            on_host = self._fetched | self._unsent
            return {name: on_host[name] for name in names}

    def write_state(self, states: Tensors) -> None:
        with self._in_use:
            self._state_matters = True
            self._unsent.update(states)

    def forget_state(self) -> None:
        with self._in_use:
            self._state_matters, self._fetched = False, {}
            self._unsent = {name: self._unsent[name] for name in self._unskippable}

    def why_not_beside(self, other: object) -> str:
        if isinstance(other, CardSession) and self._in_the_way([other]):
            return (
                "it would take turns with the model on a device, and move all state at every guess. Give it "
                "another device, or build with an hw.num_cores at which both fit"
            )
        return ""

    def close(self) -> None:
        if not self._home.is_current:  # The devices are the parent's.
            return
        with _changing_turns:
            _loaded.discard(self)
            self._program.deactivate()

    def _start(self, feeds: Tensors, fetch: Collection[str], also: Collection[str] = ()) -> StartedRun:
        """Start a run, and wait for it only if it brings states back. `also` names further outputs."""
        if not self._program.active:
            with _changing_turns:
                for rival in self._rivals():
                    rival._leave_device()
                self._program.activate()
        # The compiler may drop an input of which only the shape is read.
        inputs = self._unsent | {name: value for name, value in feeds.items() if name in self._inputs}
        shapes = self._variant(inputs)
        retained = {name + RETAINED for name in (*fetch, *self._unskippable)}
        wanted = {
            name: shapes[name]
            for name, binding in self._outputs.items()
            if name in retained or name in also or not name.endswith(RETAINED) or not binding.skippable
        }
        run = self._program.start(inputs, wanted)
        results = self._program.finish(run) if retained else {}
        self._fetched = {name.removesuffix(RETAINED): results[name] for name in retained}
        self._unsent = {name: self._fetched[name] for name in self._unskippable}
        return run

    def _finish(self, run: StartedRun) -> dict[str, np.ndarray]:
        with self._in_use:
            results = self._program.finish(run)
        return {
            name: value.astype(self._dtypes.get(name, value.dtype))
            for name, value in results.items()
            if not name.endswith(RETAINED)
        }

    def _leave_device(self) -> None:
        """Make room for another program. That erases the device's states, so they wait on the host."""
        with self._in_use:
            if self._state_matters:
                self.write_state(self.read_state(self._states))
            self._program.deactivate()

    def _rivals(self) -> list["CardSession"]:
        """Return the active sessions that leave this one too few cores."""
        return self._in_the_way([other for other in _loaded if other._program.active])

    def _in_the_way(self, others: Collection["CardSession"]) -> list["CardSession"]:
        by_device = ([other for other in others if number in other.device_ids] for number in self.device_ids)
        crowded = (own for own in by_device if self._share + sum(other._share for other in own) > 1)
        return list(dict.fromkeys(other for own in crowded for other in own))

    def _padding(self) -> Tensors:
        """Return the inputs of the shortest run that changes no state."""
        shapes = min(self._program.variants, key=lambda shapes: shapes["input_ids"][-1])
        feeds = {
            name: np.full(shapes[name], PADDING if name in ("position_ids", "image_idx") else 0, np.int64)
            for name in self._inputs
            if name + RETAINED not in self._outputs
        }
        if "batch_index" in feeds:
            feeds["batch_index"][:, 0] = range(len(feeds["batch_index"]))
        return feeds

    def _variant(self, inputs: Tensors) -> dict[str, Shape]:
        """Return the shapes of the specialization that takes these inputs. The card checks outputs too."""
        for shapes in self._program.variants:
            if all(shapes[name] == value.shape for name, value in inputs.items()):
                return shapes
        given = ", ".join(f"{name} {list(value.shape)}" for name, value in list(inputs.items())[:6])
        raise StageError(f"The QPC was not compiled for these shapes: {given}.")
