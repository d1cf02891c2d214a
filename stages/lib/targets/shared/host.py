"""Runs a program's graph on ONNX Runtime, with its state updated in place."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from stages.errors import StageError
from stages.lib.cores import usable_cores
from stages.lib.ir.interface import RETAINED
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.session import Tensors

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when the library loads.

import onnxruntime as ort

_FATAL_ONLY = 4


class HostSession:
    def __init__(self, folder: Path, options: RunOptions, graph: bytes | None = None) -> None:
        """`graph` takes the place of the program's own, over the same weights. It may have fewer ports."""
        spec = ProgramSpec.read(folder)
        self.runner = f"ONNX Runtime {ort.__version__} on the CPU"
        self._folder = folder
        try:
            self._session = _load(
                graph or (folder / spec.graph).read_bytes(), folder.absolute().parent, options
            )
        except Exception as error:  # Its errors have no common base.
            raise StageError(f"ONNX Runtime cannot load {folder}: {error}") from error
        self._inputs = {port.name for port in self._session.get_inputs()}
        self._outputs = [port.name for port in self._session.get_outputs()]
        self._results = [name for name in self._outputs if not name.endswith(RETAINED)]
        symbols = spec.specializations[0]
        symbols = symbols | {"batch_size": symbols.get("full_batch_size", symbols["batch_size"])}
        ports = [port for port in spec.interface.states if port.name in self._inputs]
        self._state = {port.name: np.zeros(port.sized(symbols), port.dtype) for port in ports}
        self._fed = {
            port.name: np.zeros(port.sized(symbols), port.dtype)
            for port in spec.interface.inputs
            if port.name in self._inputs - self._state.keys() and port.name + RETAINED in spec.interface.names
        }
        """The inputs other than state, as last given. Retained ones start as zeros, as on a card."""
        self._bindings: dict[int | None, Any] = {}

    def run(self, feeds: Tensors, *, give_state: bool = False) -> dict[str, np.ndarray]:
        for name, value in feeds.items():
            if name in self._state:
                self._state[name][...] = value
            elif name in self._inputs:
                self._fed[name] = np.ascontiguousarray(value)
        binding = self._binding(self._only_slot(feeds))
        for name, value in self._fed.items():
            binding.bind_cpu_input(name, value)
        for name in self._results:
            binding.bind_output(name)
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:
            raise StageError(f"ONNX Runtime failed to run {self._folder}: {error}") from error
        values = binding.get_outputs_as_ortvaluevector()
        outputs = {name: values[index].numpy() for index, name in enumerate(self._results)}
        return outputs | self._state if give_state else outputs

    def close(self) -> None:
        self._bindings.clear()
        self._state, self._fed, self._session = {}, {}, None

    def _only_slot(self, feeds: Tensors) -> int | None:
        """A graph that takes no `batch_index` is run on all the slots, or on a view of one."""
        if "batch_index" in self._inputs or "batch_index" not in feeds or len(feeds["batch_index"]) > 1:
            return None
        return int(feeds["batch_index"].item())

    def _binding(self, slot: int | None) -> Any:
        """Input and output share memory. That is safe: a graph reads its state only to make the new one."""
        if slot not in self._bindings:
            binding = self._bindings[slot] = self._session.io_binding()
            for name in self._results:
                binding.bind_output(name)
            for name, state in self._state.items():
                view = state if slot is None else state[slot : slot + 1]
                memory = ("cpu", 0, view.dtype.type, view.shape, view.ctypes.data)
                binding.bind_input(name, *memory)
                if name + RETAINED in self._outputs:
                    binding.bind_output(name + RETAINED, *memory)
        return self._bindings[slot]


def _load(graph: bytes, weights: Path, options: RunOptions) -> Any:
    ort.disable_telemetry_events()
    ort.set_default_logger_severity(_FATAL_ONLY)
    settings = ort.SessionOptions()
    settings.log_severity_level = _FATAL_ONLY
    settings.intra_op_num_threads = options.threads or usable_cores()
    settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights))
    return ort.InferenceSession(graph, settings, providers=["CPUExecutionProvider"], enable_fallback=False)
