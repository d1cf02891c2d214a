"""Runs a program on the adapter. State stays there, and a decode step replays commands recorded once."""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from stages.errors import InputError, UnsupportedError
from stages.lib.ir.interface import FEATURES, RETAINED, Port
from stages.lib.ir.lowering import serialised
from stages.lib.ir.ports import describe
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.forks import never_freed_in_forks
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.program_files import ProgramFiles
from stages.lib.runtime.session import Tensors
from stages.lib.sizes import format_size
from stages.lib.targets.gpu import provider
from stages.lib.targets.gpu.adapter import Adapter
from stages.lib.targets.gpu.discovery import usable_adapter
from stages.lib.targets.gpu.guard import guard_bindings
from stages.lib.targets.gpu.options import HOST_INPUTS, LARGEST_BUFFER, REACH, adapter_number
from stages.lib.targets.gpu.origins import Origins
from stages.lib.targets.gpu.provider import allocate, download, upload, using_device
from stages.lib.targets.gpu.states import DeviceStates, row_bytes
from stages.lib.targets.gpu.widening import widen_floats
from stages.lib.targets.shared.host import ort

_UNREAD = "image_idx_output"
"""The host has no use for this output, since each run is fed only its own images."""
_KEPT_STEPS = 8
"""A step is captured for each number of busy rows. Each holds its buffers, so a bank keeps this many."""
_SNAPSHOT_SHARE = 4
"""Snapshots may take one in so many of the bytes that weights and state leave. Runs need the others."""


@dataclass(frozen=True)
class _Step:
    """Holds the tensors that a captured step reads and writes. They must stay where they are."""

    number: int
    binding: Any
    inputs: Mapping[str, Any]
    outputs: Mapping[str, tuple[Any, np.dtype]]


class GpuSession:
    """A session whose states are tensors on the device."""

    state_on_host = False

    def __init__(self, folder: Path, options: RunOptions, graph: bytes | None = None) -> None:
        """Load the program. A given `graph` replaces its own, and may lack ports or have more."""
        self._folder, spec, adapter = folder, ProgramSpec.read(folder), usable_adapter(options)
        self.runner = f"ONNX Runtime {ort.__version__} with WebGPU on {adapter}"
        self.max_patches = math.isqrt(min(adapter.binding_bytes, LARGEST_BUFFER) // 4)
        """A head's scores must fit one binding, since the provider's Softmax is wrong past it."""
        self._slots = spec.shapes.slots if spec.shapes else 0
        self._steps: dict[tuple[int, int], _Step] = {}
        """The captured steps by their first row and their number of rows. The latest to run is the last."""
        self._numbers = itertools.count()
        self._session: Any = None
        self._files = ProgramFiles.weights_of(folder)  # A node that falls back to the CPU may map them.
        never_freed_in_forks(self)
        with using_device(f"load {folder}"), self._files.opening(), self._files.reading():
            provider.take_adapter(adapter_number(options))
            self._model = model = ir.from_proto(
                onnx.load_from_string(graph or (folder / spec.graph).read_bytes())
            )
            if not adapter.has_fp16 and widen_floats(model):
                self.runner += ", in fp32 since it lacks fp16"
            guard_bindings(model, adapter.binding_bytes)
            states = self._states(spec)
            spare = _spare_bytes(model, self._slots * sum(map(row_bytes, states)), adapter)
            self._load(spec)
            self.device_rows = DeviceStates(
                self._session, states, self._slots or 1, adapter, spare // _SNAPSHOT_SHARE
            )
        self._inputs = {str(value.name) for value in model.graph.inputs}
        outputs = [str(value.name) for value in model.graph.outputs]
        self._retained = {name.removesuffix(RETAINED) for name in outputs if name.endswith(RETAINED)}
        self._overwritten = {port.name: port.dtype for port in states if port.state != "full"}
        self._results = [name for name in outputs if not name.endswith(RETAINED) and name != _UNREAD]
        one_token = spec.specializations[0] | {"vision_batch_size": 1, "vision_size": 1}
        features = (port for port in spec.interface.inputs if port.name in FEATURES)
        self._no_images = {port.name: np.zeros(port.sized(one_token), port.dtype) for port in features}

    @property
    def notes(self) -> tuple[str, ...]:
        """Sentences on what the provider does not do for this graph."""
        notes = []
        if fallbacks := self.fallbacks():
            notes.append(f"The WebGPU provider leaves {', '.join(fallbacks)} to the CPU, which is slow.")
        if self._slots and not self.captures:
            notes.append("WebGPU cannot capture a decode step, since it copies between CPU and GPU.")
        return tuple(notes)

    def fallbacks(self) -> list[str]:
        """Return the operators that run on the CPU although they are no arithmetic on shapes."""
        names = tuple(f"_{node.name}" for node in Origins(self._model).nodes("device"))
        on_cpu = provider.nodes_on_cpu(self._session)
        # ONNX Runtime puts a prefix before a node's name as it inlines a layer.
        return sorted({kind for name, kind in on_cpu if f"_{name}".endswith(names)})

    def run(self, feeds: Tensors, *, fetch_state: bool = False) -> dict[str, np.ndarray]:
        if REACH in self._inputs:
            positions = feeds["position_ids"].reshape(-1, feeds["input_ids"].size)[0]
            feeds = {**feeds, REACH: np.array(positions.max() + 1)}
        given = {name: x for name, x in {**self._no_images, **feeds}.items() if name in self._inputs}
        with using_device(f"run {self._folder}"), self._files.reading():
            if not self._slots:
                return self._run_once(given, {})
            count, length = feeds["input_ids"].shape
            rows = int(feeds["batch_index"][0, 0]) if "batch_index" in feeds else 0, count
            with self.device_rows.sparing_others(*rows):
                if self.captures and length == 1 and FEATURES[0] not in feeds:
                    return self._replay(self._step(rows, given), given)
                return self._run_once(given, self.device_rows.leading(*rows))

    def read_state(self, names: Collection[str]) -> Tensors:
        with using_device("hand over its state"):
            return self.device_rows.read(names)

    def write_state(self, states: Tensors) -> None:
        with using_device("take a state"):
            self.device_rows.write(states)

    def forget_state(self) -> None:
        """Do nothing, since the device keeps its states at no cost."""

    def close(self) -> None:
        if not provider.home().is_current:
            return
        self._files.close()
        with using_device(f"close {self._folder}"):
            self._steps, self._session = {}, None
            self.device_rows.close()

    def _states(self, spec: ProgramSpec) -> list[Port]:
        """Return each state with one row's shape. The graph's may be longer or wider than the spec's."""
        inputs = {value.name: value for value in self._model.graph.inputs}
        ports = (
            replace(describe(inputs[p.name]), state=p.state)
            for p in spec.interface.states
            if p.name in inputs
        )
        return [replace(port, shape=port.shape[1:]) for port in ports]

    def _load(self, spec: ProgramSpec) -> None:
        """Load the graph for capture, or without it if a node falls back to the CPU."""
        graph, weights = serialised(self._model), self._folder.absolute().parent
        self.captures = spec.shapes is not None
        try:
            self._session = provider.load(graph, weights, captures=self.captures)
        except Exception as error:
            if "graph capture" not in str(error):
                raise
            self._session, self.captures = provider.load(graph, weights), False
            if self._slots > 1 and spec.context.guesses:
                raise UnsupportedError(
                    f"{' '.join(self.notes)} Without capture it cannot check the guesses of several slots. "
                    "Use speculation.method=off."
                ) from error

    def _run_once(self, feeds: Tensors, state: Mapping[str, Any]) -> dict[str, np.ndarray]:
        binding = self._session.io_binding()
        for name, value in feeds.items():
            binding.bind_ortvalue_input(name, provider.on_host(value))
        for name in self._results:
            binding.bind_output(name)
        self._bind_in_place(binding, state)
        self._session.run_with_iobinding(binding, _as_step(-1))
        values = binding.get_outputs_as_ortvaluevector()
        return {name: values[index].numpy() for index, name in enumerate(self._results)}

    def _step(self, rows: tuple[int, int], feeds: Tensors) -> _Step:
        """Return the step for so many rows, and let go of the one that has waited longest, if need be."""
        step = self._steps.pop(rows, None) or self._captured(feeds, self.device_rows.leading(*rows))
        self._steps[rows] = step
        if len(self._steps) > _KEPT_STEPS * self.device_rows.banks:
            self._session.release_captured_graph(self._steps.pop(next(iter(self._steps))).number)
        return step

    def _captured(self, feeds: Tensors, state: Mapping[str, Any]) -> _Step:
        """Record a step, and undo it. ONNX Runtime runs it more than once, which a recurrence would count."""
        states = [state[name] for name in self._overwritten]
        kept = [allocate(self._session, state[n].shape(), dtype) for n, dtype in self._overwritten.items()]
        provider.copy(states, kept)
        step = self._pinned(feeds, self._run_once(feeds, state), state)
        self._session.run_with_iobinding(step.binding, _as_step(step.number))
        provider.copy(kept, states)
        return step

    def _pinned(self, feeds: Tensors, results: Tensors, state: Mapping[str, Any]) -> _Step:
        """Return tensors for all later steps of these rows, shaped like the first one's."""
        binding = self._session.io_binding()
        inputs = {name: upload(self._session, x) for name, x in feeds.items() if name not in HOST_INPUTS}
        outputs = {name: (upload(self._session, x), x.dtype) for name, x in results.items()}
        for name, tensor in inputs.items():
            binding.bind_ortvalue_input(name, tensor)
        for name, (tensor, _) in outputs.items():
            binding.bind_ortvalue_output(name, tensor)
        self._bind_in_place(binding, state)
        changing = {name: x for name, x in inputs.items() if name not in FEATURES}
        return _Step(next(self._numbers), binding, changing, outputs)

    def _bind_in_place(self, binding: Any, state: Mapping[str, Any]) -> None:
        for name, tensor in state.items():
            binding.bind_ortvalue_input(name, tensor)
            if name in self._retained:  # One layer alone may read another's cache, for its length.
                binding.bind_ortvalue_output(name + RETAINED, tensor)

    def _replay(self, step: _Step, feeds: Tensors) -> dict[str, np.ndarray]:
        for name, tensor in step.inputs.items():
            tensor.update_inplace(feeds[name])
        self._session.run_with_iobinding(step.binding, _as_step(step.number))
        return {name: download(*output) for name, output in step.outputs.items()}


def _as_step(number: int) -> Any:
    """Return the options that capture or replay the step of that number. With -1, a run does neither."""
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(number))
    return options


def _spare_bytes(model: ir.Model, state: int, adapter: Adapter) -> int:
    """Return the memory that a program leaves, or refuse it. The provider may ignore a failed allocation."""
    weights = sum(map(_loaded_bytes, model.graph.initializers.values()))
    if weights + state > adapter.memory_bytes:
        raise InputError(
            f"This program needs {format_size(weights)} for weights and {format_size(state)} for state, and "
            f"{adapter.name} has {format_size(adapter.memory_bytes)}. {provider.LESS_DEVICE_MEMORY}"
        )
    return adapter.memory_bytes - weights - state


def _loaded_bytes(weight: ir.Value) -> int:
    """Return what a weight takes on the device. One that the graph casts is widened as it loads."""
    assert weight.const_value is not None
    is_widened = any(reader.op_type == "Cast" for reader in weight.consumers())
    return 4 * weight.const_value.size if is_widened else weight.const_value.nbytes
