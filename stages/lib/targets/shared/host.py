"""Runs a program's graph on ONNX Runtime, with its state updated in place."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stages.errors import LESS_MEMORY, StageError
from stages.lib.cores import default_threads
from stages.lib.ir.interface import RETAINED
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.forks import HomeProcess, never_freed_in_forks
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.program_files import ProgramFiles
from stages.lib.runtime.session import Tensors
from stages.lib.runtime.state_memory import zeroed_state

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when the library loads.

import onnxruntime as ort

_FATAL_ONLY = 4
_MOST_BINDINGS = 256
_OUT_OF_MEMORY = ("bad_alloc", "Failed to allocate memory", "Cannot allocate memory")
_MANY_WEIGHTS = 1 << 25
"""A model with fewer weights than this is small enough to run exactly as its graph is written."""
_FEW_WEIGHTS = 1 << 22
"""A model with fewer weights than this runs on one thread, since others would mostly spin and wait."""


class HostSession:
    """A session whose states are NumPy arrays, which ONNX Runtime reads and writes where they lie."""

    state_on_host = True

    def __init__(
        self,
        folder: Path,
        options: RunOptions,
        graph: bytes | None = None,
        weights: Tensors | None = None,
        operators: Path | None = None,
    ) -> None:
        """Load the program. A given `graph` replaces its own, and may lack ports. Given `weights` do too.

        `operators` is a library of custom operators that the graph calls.
        """
        self._weights = dict(weights or {})  # ONNX Runtime may read them for as long as the session lasts.
        spec = ProgramSpec.read(folder).resized(options.ctx_len, options.slots)
        self.runner = f"ONNX Runtime {ort.__version__} on the CPU"
        self._folder, self._home = folder, HomeProcess()
        if options.threads is None and spec.interface.weights < _FEW_WEIGHTS:
            options = replace(options, threads=1)
        try:
            graph = graph or (folder / spec.graph).read_bytes()
            if spec.static_shapes and spec.interface.weights > _MANY_WEIGHTS:
                from stages.lib.targets.shared.regrouping import regrouped

                graph = regrouped(graph)
            self._files = ProgramFiles.weights_of(folder)
            with self._files.opening(), self._files.reading():
                self._session = _load(graph, folder.absolute().parent, self._weights, options, operators)
        except Exception as error:  # Its errors have no common base.
            raise _failure(f"cannot load {folder}", error) from error
        inputs = (*self._session.get_inputs(), *self._session.get_overridable_initializers())
        self._inputs = {port.name for port in inputs}
        halves = {port.name: "float16" for port in inputs if port.type == "tensor(float16)"}
        self._outputs = [port.name for port in self._session.get_outputs()]
        self._results = [name for name in self._outputs if not name.endswith(RETAINED)]
        symbols = spec.specializations[0]
        symbols = symbols | {"batch_size": symbols.get("full_batch_size", symbols["batch_size"])}
        ports = [port for port in spec.interface.states if port.name in self._inputs]
        self._state = {
            port.name: zeroed_state(port.sized(symbols), halves.get(port.name, port.dtype)) for port in ports
        }
        self._fed = {
            port.name: np.zeros(port.sized(symbols), port.dtype)
            for port in spec.interface.inputs
            if port.name in self._inputs - self._state.keys() and port.name + RETAINED in spec.interface.names
        }
        """The inputs other than state, as last given. Retained ones start as zeros, as on a card."""
        self._bindings: dict[range | None, tuple[Any, dict[str, np.ndarray]]] = {}
        """For each range of slots, its binding and the buffers of `_fed` that it is bound to."""

    def run(self, feeds: Tensors, *, fetch_state: bool = False) -> dict[str, np.ndarray]:
        self._home.check()
        for name, value in feeds.items():
            if name in self._inputs:
                self._feed(name, value)
        binding = self._binding(self._slots(feeds))
        for name in self._results:
            binding.bind_output(name)
        try:
            with self._files.reading():
                self._session.run_with_iobinding(binding)
        except Exception as error:
            raise _failure(f"failed to run {self._folder}", error) from error
        values = binding.get_outputs_as_ortvaluevector()
        return {name: values[index].numpy() for index, name in enumerate(self._results)}

    def read_state(self, names: Collection[str]) -> Tensors:
        return {name: self._state[name] for name in names if name in self._state}

    def write_state(self, states: Tensors) -> None:
        for name, value in states.items():
            if value is not self._state[name]:
                self._state[name][...] = value

    def forget_state(self) -> None:
        """Do nothing, since it costs the host nothing to preserve its states."""

    def close(self) -> None:
        self._bindings.clear()
        self._files.close()
        self._state, self._fed, self._session, self._weights = {}, {}, None, {}

    def _feed(self, name: str, value: np.ndarray) -> None:
        """Copy an input into its buffer. Binding costs more than that, so a buffer lasts while it fits."""
        buffer = self._fed.get(name)
        if buffer is not None and buffer.shape == value.shape and buffer.dtype == value.dtype:
            buffer[...] = value
            return
        self._fed[name] = np.array(value, order="C")

    def _slots(self, feeds: Tensors) -> range | None:
        """Return the slots that a graph without `batch_index` is to run on, or None for all of them."""
        if "batch_index" in self._inputs or (slots := feeds.get("batch_index")) is None:
            return None
        return range(slots.item(0), slots.item(0) + len(slots))

    def _binding(self, slots: range | None) -> Any:
        """Return the binding for these slots, with the inputs as they were last fed."""
        if slots not in self._bindings:
            if len(self._bindings) == _MOST_BINDINGS:
                del self._bindings[next(iter(self._bindings))]
            self._bindings[slots] = self._bind_states(slots), {}
        binding, bound = self._bindings[slots]
        for name, buffer in self._fed.items():
            if bound.get(name) is not buffer:
                binding.bind_input(name, *_memory(buffer))
                bound[name] = buffer
        return binding

    def _bind_states(self, slots: range | None) -> Any:
        """Bind each state's input and output to one buffer. A graph reads it only to make the new one."""
        binding = self._session.io_binding()
        for name in self._results:
            binding.bind_output(name)
        for name, state in self._state.items():
            memory = _memory(state if slots is None else state[slots.start : slots.stop])
            binding.bind_input(name, *memory)
            if name + RETAINED in self._outputs:
                binding.bind_output(name + RETAINED, *memory)
        return binding


def _failure(what: str, error: Exception) -> StageError:
    if isinstance(error, StageError):
        return StageError(str(error))
    if isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY):
        return StageError(f"ONNX Runtime {what}: it ran out of memory. {LESS_MEMORY}")
    return StageError(f"ONNX Runtime {what}: {error}")


def _memory(array: np.ndarray) -> tuple[str, int, type, tuple[int, ...], int]:
    """Describe a contiguous array as a binding takes it. The caller must keep the array alive."""
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data


def _load(graph: bytes, weights: Path, replaced: Tensors, options: RunOptions, operators: Path | None) -> Any:
    ort.disable_telemetry_events()
    ort.set_default_logger_severity(_FATAL_ONLY)
    settings = ort.SessionOptions()
    settings.log_severity_level = _FATAL_ONLY
    settings.intra_op_num_threads = options.threads or default_threads()
    settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights))
    if operators:
        settings.register_custom_ops_library(str(operators))
        # The library has threads of its own, which need the cores.
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    else:
        # By default an idle thread spins for some 30 ms, on a core that a busy machine needs.
        settings.add_session_config_entry("session.intra_op.spin_duration_us", "100")
    if replaced:
        arrays = [ort.OrtValue.ortvalue_from_numpy(array) for array in replaced.values()]
        settings.add_external_initializers(list(replaced), arrays)
    session = ort.InferenceSession(graph, settings, providers=["CPUExecutionProvider"], enable_fallback=False)
    return never_freed_in_forks(session)
