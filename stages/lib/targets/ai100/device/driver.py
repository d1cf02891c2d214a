"""Loads one QPC through the SDK's `qaicrt`, and runs it on buffers."""

import importlib
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import ml_dtypes
import numpy as np

from stages.errors import StageError
from stages.lib.targets.ai100.device.placement import Placement
from stages.lib.targets.ai100.device.sdk import runtime_folders

TIMEOUT_MS = 60_000
TIMEOUT_PROPERTIES = ("dataPathTimeoutMs", "SubmitRetryTimeoutMs")
"""Which of these there is depends on the SDK's release."""
DTYPES = {
    "FLOAT_TYPE": "float32",
    "FLOAT_16_TYPE": "float16",
    "INT64_I_TYPE": "int64",
    "INT32_I_TYPE": "int32",
    "INT32_Q_TYPE": "int32",
    "INT16_Q_TYPE": "int16",
    "INT8_TYPE": "int8",
    "INT8_Q_TYPE": "int8",
    "UINT8_Q_TYPE": "uint8",
}
_BFLOAT16_TYPE = 11
"""Some releases of the SDK have no name for this number."""

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Binding:
    """One input or output buffer of a QPC."""

    name: str
    is_input: bool
    dtype: np.dtype
    skippable: bool
    """Whether an empty buffer may stand for the device's own copy."""


@dataclass(eq=False)
class StartedRun:
    """A run that has been handed to the devices. `LoadedProgram.finish` gives its outputs."""

    execution: Any
    outputs: Mapping[str, Shape]
    sent: Any
    """The runtime may read the buffers and their dimensions until the run has ended."""
    outcome: dict[str, np.ndarray] | StageError | None = None


class LoadedProgram:
    """A QPC that has been loaded onto its devices. It can run only while it is active."""

    def __init__(self, qpc: Path, device_ids: Sequence[int], sdk_root: str, placement: Placement) -> None:
        self._qaicrt = qaicrt = _import("qaicrt", sdk_root)
        api = _import("QAicApi_pb2", sdk_root)
        self.device_ids, self.chip, partitions = tuple(device_ids), placement.chip, placement.partitions
        self._where = f"{qpc} on device {', '.join(map(str, device_ids))}"
        self.runs_in_flight = partitions + 1 if partitions > 1 else 1
        """One run waits before the first partition, so that it never waits for the host."""
        self.active = False
        self._idle: list[Any] = []
        """The execution objects that have no run."""
        self._started: deque[StartedRun] = deque()
        properties = qaicrt.QAicProgramProperties()
        for name in TIMEOUT_PROPERTIES:
            if hasattr(properties, name):
                setattr(properties, name, TIMEOUT_MS)
        if len(device_ids) > 1:
            properties.devMapping = ":".join(map(str, device_ids))
        try:
            self._context = qaicrt.Context(qaicrt.QIDList(list(device_ids)))
            self._queue = qaicrt.Queue(self._context, device_ids[0])
            if partitions > 1:  # With several threads, a chunk could overtake the one before it.
                in_order = qaicrt.QAicQueueProperties()
                in_order.numThreadsPerQueue = 1
                self._queue.initProperties(in_order)
            self._qpc = qaicrt.Qpc(str(qpc))
            device = device_ids[0] if len(device_ids) == 1 else None
            self._program = qaicrt.Program(self._context, device, self._qpc, properties)
        except RuntimeError as error:
            raise StageError(f"The Cloud AI runtime cannot open {self._where}: {error}") from error
        status, data = self._qpc.getIoDescriptor()
        self._require(status, "describe")
        self.bindings, self.variants = _describe(api, bytes(data))
        self._require(self._program.load(), "load")

    def activate(self) -> None:
        """Take the devices' cores. The retained state starts as whatever was in their memory."""
        self._require(self._program.activate(), "activate")
        self._idle = [self._qaicrt.ExecObj(self._context, self._program) for _ in range(self.runs_in_flight)]
        self.active = True

    def deactivate(self) -> None:
        """Free the cores. The retained state goes with them."""
        if self.active:
            while self._started:
                self._finish_oldest()
            self.active, self._idle = False, []
            self._require(self._program.deactivate(), "deactivate")

    def start(self, inputs: Mapping[str, np.ndarray], outputs: Mapping[str, Shape]) -> StartedRun:
        """Send `inputs` and ask for `outputs`, behind the runs in flight. Every other binding is skipped."""
        if not self._idle:
            self._finish_oldest()
        buffers, dims = [], []
        for binding in self.bindings:
            if binding.name in inputs:
                array = np.asarray(inputs[binding.name], binding.dtype)
            else:
                array = np.zeros(outputs.get(binding.name, 0), binding.dtype)
            buffers.append(self._qaicrt.QBuffer(array.tobytes()))
            dims.append((array.itemsize, list(array.shape)))
        dims = self._qaicrt.BufferDimensionsVecRef(dims)
        self._require(self._idle[-1].setData(buffers, dims), "feed")
        self._require(self._queue.enqueue(self._idle[-1]), "enqueue")
        self._started.append(run := StartedRun(self._idle.pop(), outputs, (buffers, dims)))
        return run

    def finish(self, run: StartedRun) -> dict[str, np.ndarray]:
        """Wait for the run, and return its outputs."""
        while run.outcome is None:
            self._finish_oldest()
        if isinstance(run.outcome, StageError):
            raise run.outcome
        return run.outcome

    def _finish_oldest(self) -> None:
        """A failure is kept for whoever asks for that run's outputs."""
        run = self._started[0]
        try:
            self._require(run.execution.waitForCompletion(), "run")
            status, results = run.execution.getData()
            self._require(status, "read from")
            run.outcome = {
                binding.name: np.frombuffer(bytes(result), binding.dtype).reshape(run.outputs[binding.name])
                for binding, result in zip(self.bindings, results, strict=True)
                if binding.name in run.outputs
            }
        except StageError as error:
            run.outcome = error
        self._idle.append(self._started.popleft().execution)
        run.execution = run.sent = None

    def _require(self, status: Any, action: str) -> None:
        if status != self._qaicrt.QStatus.QS_SUCCESS:
            raise StageError(
                f"The Cloud AI runtime could not {action} {self._where} ({status}). "
                "`qaic-util -q` shows whether the device is ready and free; hw.device_ids picks another."
            )


def _import(name: str, sdk_root: str) -> ModuleType:
    folder = runtime_folders(sdk_root)[name]
    try:
        return importlib.import_module(name)
    except ImportError:
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    try:
        return importlib.import_module(name)
    except Exception as error:  # The SDK's generated code raises what it likes at an unexpected protobuf.
        raise StageError(
            f"There is a card, but {name} does not import from {folder} ({error}). "
            "Install the Cloud AI Platform SDK, and use a Python and a protobuf that it supports."
        ) from error


def _describe(api: ModuleType, data: bytes) -> tuple[list[Binding], list[dict[str, Shape]]]:
    """Return the bindings in their order, and their shapes in each specialization."""
    description = api.IoDesc()
    description.ParseFromString(data)
    dtypes = {getattr(api, name): np.dtype(dtype) for name, dtype in DTYPES.items() if hasattr(api, name)}
    dtypes[getattr(api, "BFLOAT16_TYPE", _BFLOAT16_TYPE)] = np.dtype(ml_dtypes.bfloat16)
    ports = sorted(description.selected_set.bindings, key=lambda port: port.index)
    bindings = []
    for port in ports:
        if port.type not in dtypes:
            raise StageError(
                f"The QPC's buffer {port.name!r} has the type {port.type}, which is not supported."
            )
        name, is_input = port.name.rpartition("/")[2], port.dir == api.BUFFER_IO_TYPE_INPUT
        bindings.append(Binding(name, is_input, dtypes[port.type], port.is_partial_buf_allowed))
    variants = [allowed.shapes for allowed in description.allowed_shapes] or [ports]
    return bindings, [
        {binding.name: tuple(shape.dims) for binding, shape in zip(bindings, shapes, strict=True)}
        for shapes in variants
    ]
