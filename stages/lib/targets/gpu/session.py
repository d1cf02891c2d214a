"""Runs a program on the adapter. State stays there, and a decode step replays commands recorded once."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from stages.errors import InputError, UnsupportedError
from stages.lib.ir.interface import FEATURES, NUM_LOGITS, RETAINED
from stages.lib.ir.lowering import serialised
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.quantize.precision import Precision
from stages.lib.runtime.forks import never_freed_in_forks
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.program_files import ProgramFiles
from stages.lib.runtime.session import Tensors
from stages.lib.targets.gpu import provider
from stages.lib.targets.gpu.adapter import Adapter, gibibytes
from stages.lib.targets.gpu.discovery import usable_adapter
from stages.lib.targets.gpu.options import LARGEST_BUFFER, most_padding
from stages.lib.targets.gpu.origins import Origins
from stages.lib.targets.gpu.provider import allocate, download, upload, using_device
from stages.lib.targets.gpu.slots import SlotStage
from stages.lib.targets.gpu.widening import widen_floats
from stages.lib.targets.shared.host import ort

_UNREAD = "image_idx_output"
"""The host has no use for this output, since each run is fed only its own images."""


@dataclass(frozen=True)
class _Step:
    """Holds the tensors that a captured step reads and writes. They must stay where they are."""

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
        self._uncaptured = ort.RunOptions()
        self._uncaptured.add_run_config_entry("gpu_graph_id", "-1")
        self._step: _Step | None = None
        self._session: Any = None
        self._files = ProgramFiles.weights_of(folder)  # A node that falls back to the CPU may map them.
        never_freed_in_forks(self)
        with using_device(f"load {folder}"), self._files.opening(), self._files.reading():
            self._model = model = ir.from_proto(
                onnx.load_from_string(graph or (folder / spec.graph).read_bytes())
            )
            if spec.precision is Precision.FP16 and not adapter.has_fp16:
                widen_floats(model)
                self.runner += ", in fp32 since it lacks fp16"
            shapes = self._state_shapes(spec)
            _check_fit(model, shapes.values(), adapter)
            self._load(spec)
            self._dtypes = {port.name: port.dtype for port in spec.interface.states}
            self._state = {n: upload(self._session, np.zeros(s, self._dtypes[n])) for n, s in shapes.items()}
            prefills_singly = spec.shapes and spec.shapes.full_batch_size and self._slots > 1
            self._stage = SlotStage(self._state, self._dtypes) if prefills_singly and shapes else None
        self._inputs = {str(value.name) for value in model.graph.inputs}
        outputs = [str(value.name) for value in model.graph.outputs]
        self._retained = {name.removesuffix(RETAINED) for name in outputs if name.endswith(RETAINED)}
        self._overwritten = [p.name for p in spec.interface.states if p.state != "full" and p.name in shapes]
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
        is_step = self.captures and feeds["input_ids"].shape == (self._slots, 1) and FEATURES[0] not in feeds
        given = {name: x for name, x in {**self._no_images, **feeds}.items() if name in self._inputs}
        with using_device(f"run {self._folder}"), self._files.reading():
            if is_step:
                self._step = self._step or self._captured(given)
                return self._replay(self._step, given)
            if self._stage and len(feeds["input_ids"]) < self._slots:
                with self._stage.holding(feeds["batch_index"].item()) as state:
                    return self._run_once(given, state)
            return self._run_once(given, self._state)

    def read_state(self, names: Collection[str]) -> Tensors:
        with using_device("hand over its state"):
            return {
                name: download(self._state[name], self._dtypes[name]) for name in names if name in self._state
            }

    def write_state(self, states: Tensors) -> None:
        with using_device("take a state"):
            for name, value in states.items():
                self._state[name].update_inplace(value)

    def forget_state(self) -> None:
        """Do nothing, since the device keeps its states at no cost."""

    def close(self) -> None:
        if not provider.home().is_current:
            return
        self._files.close()
        with using_device(f"close {self._folder}"):
            self._step, self._stage, self._state, self._session = None, None, {}, None

    def _state_shapes(self, spec: ProgramSpec) -> dict[str, tuple[int, ...]]:
        """Take the shapes from the graph, whose caches may be longer than the context."""
        states = {port.name for port in spec.interface.states}
        ports = (value for value in self._model.graph.inputs if value.name in states)
        return {
            str(port.name): (self._slots, *ir.Shape(port.shape[1:]).numpy()) for port in ports if port.shape
        }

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
            if spec.shapes and most_padding(spec.shapes, spec.context.guesses):
                raise UnsupportedError(
                    f"{' '.join(self.notes)} Without capture it cannot prefill a batch or check its guesses. "
                    "Use full_batch_size in place of batch_size, and speculation.method=off."
                ) from error

    def _run_once(self, feeds: Tensors, state: Mapping[str, Any]) -> dict[str, np.ndarray]:
        binding = self._session.io_binding()
        for name, value in feeds.items():
            binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(np.asarray(value, order="C")))
        for name in self._results:
            binding.bind_output(name)
        self._bind_in_place(binding, state)
        self._session.run_with_iobinding(binding, self._uncaptured)
        values = binding.get_outputs_as_ortvaluevector()
        return {name: values[index].numpy() for index, name in enumerate(self._results)}

    def _captured(self, feeds: Tensors) -> _Step:
        """Record a step, and undo it. ONNX Runtime runs it more than once, which a recurrence would count."""
        states = [self._state[name] for name in self._overwritten]
        kept = [allocate(self._session, self._state[n].shape(), self._dtypes[n]) for n in self._overwritten]
        provider.copy(states, kept)
        step = self._pinned(feeds, self._run_once(feeds, self._state))
        self._session.run_with_iobinding(step.binding)
        provider.copy(kept, states)
        return step

    def _pinned(self, feeds: Tensors, results: Tensors) -> _Step:
        """Return tensors for all later steps, shaped like the first one's. `num_logits` stays at 1."""
        binding = self._session.io_binding()
        inputs = {name: upload(self._session, x) for name, x in feeds.items() if name != NUM_LOGITS}
        outputs = {name: (upload(self._session, x), x.dtype) for name, x in results.items()}
        for name, tensor in inputs.items():
            binding.bind_ortvalue_input(name, tensor)
        for name, (tensor, _) in outputs.items():
            binding.bind_ortvalue_output(name, tensor)
        self._bind_in_place(binding, self._state)
        return _Step(binding, {name: x for name, x in inputs.items() if name not in FEATURES}, outputs)

    def _bind_in_place(self, binding: Any, state: Mapping[str, Any]) -> None:
        for name, tensor in state.items():
            binding.bind_ortvalue_input(name, tensor)
            if name in self._retained:  # One layer alone may read another's cache, for its length.
                binding.bind_ortvalue_output(name + RETAINED, tensor)

    def _replay(self, step: _Step, feeds: Tensors) -> dict[str, np.ndarray]:
        for name, tensor in step.inputs.items():
            tensor.update_inplace(feeds[name])
        self._session.run_with_iobinding(step.binding)
        return {name: download(*output) for name, output in step.outputs.items()}


def _check_fit(model: ir.Model, states: Collection[tuple[int, ...]], adapter: Adapter) -> None:
    """Refuse a program that cannot fit. The provider may only log a failed allocation, and go on."""
    weights = sum(map(_loaded_bytes, model.graph.initializers.values()))
    state = sum(4 * math.prod(shape) for shape in states)
    if weights + state > adapter.memory_bytes:
        raise InputError(
            f"This program needs {gibibytes(weights)} for weights and {gibibytes(state)} for state, and "
            f"{adapter.name} has {gibibytes(adapter.memory_bytes)}. {provider.LESS_DEVICE_MEMORY}"
        )


def _loaded_bytes(weight: ir.Value) -> int:
    """Return what a weight takes on the device. One that the graph casts is widened as it loads."""
    assert weight.const_value is not None
    is_widened = any(reader.op_type == "Cast" for reader in weight.consumers())
    return 4 * weight.const_value.size if is_widened else weight.const_value.nbytes
