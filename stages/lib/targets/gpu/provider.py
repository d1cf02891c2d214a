"""Loads graphs on ONNX Runtime's WebGPU provider, holds tensors on its device, and explains its errors."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.errors import LESS_MEMORY, BuildError, InputError, StageError
from stages.lib.ir.builder import OPSET, GraphBuilder
from stages.lib.ir.lowering import serialised
from stages.lib.runtime.forks import HomeProcess, never_freed_in_forks, skip_exit_handlers
from stages.lib.targets.gpu.guard import GUARD
from stages.lib.targets.gpu.options import ALLOW_SOFTWARE
from stages.lib.targets.shared.host import ort

LESS_DEVICE_MEMORY = f"Choose a narrower precision, or close what else uses the GPU. {LESS_MEMORY}"
_FATAL_ONLY = 4
_OUT_OF_MEMORY = ("out_of_device_memory", "out of memory", "failed to create gpu buffer", "bad_alloc")
_TOO_LARGE = ("too many storage buffers", "exceeds the max buffer size")
_NO_ADAPTER = "failed to get a webgpu"
# The provider only logs that it has lost its device. The error comes from the next wait for a result.
_LOST = ("device lost", "device is lost", "device_lost", "failed to download data from buffer")
_TURN = threading.RLock()
"""All of a process's sessions share one command encoder, which the provider does not lock."""
_TAKEN: dict[str, int] = {}


@cache
def home() -> HomeProcess:
    """Return the process that first used the device. The provider opens it once, for all sessions."""
    return HomeProcess()


def take_adapter(number: int) -> None:
    """Choose the adapter for all of this process's sessions, by its place in `discovery.adapters`."""
    if (taken := _TAKEN.setdefault("number", number)) != number:
        raise InputError(
            f"This process already runs on adapter {taken}, and WebGPU gives a process only one. Use another "
            f"process for adapter {number}."
        )


@cache
def _device() -> Any:
    """Register the provider, and return the device through which ONNX Runtime offers it."""
    import onnxruntime_ep_webgpu as webgpu

    os.register_at_fork(after_in_child=skip_exit_handlers)
    ort.disable_telemetry_events()
    ort.set_default_logger_severity(_FATAL_ONLY)
    # Without this it wants a GPU in /sys, which containers hide. The adapter has been judged already.
    before, os.environ[ALLOW_SOFTWARE] = os.environ.get(ALLOW_SOFTWARE, ""), "1"
    try:
        if not any(device.ep_name == webgpu.get_ep_name() for device in ort.get_ep_devices()):
            ort.register_execution_provider_library("webgpu", webgpu.get_library_path())
    finally:
        os.environ[ALLOW_SOFTWARE] = before
    return next(device for device in ort.get_ep_devices() if device.ep_name == webgpu.get_ep_name())


def load(graph: bytes, weights: Path | None = None, *, captures: bool = False) -> Any:
    """Return an `InferenceSession`. One that `captures` refuses a graph that copies to or from the host."""
    device, settings = _device(), ort.SessionOptions()
    settings.log_severity_level = _FATAL_ONLY
    settings.enable_mem_pattern = False
    settings.intra_op_num_threads = 1
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # It would reorder a shape with nodes of its own, which `keep_on_device` cannot hide from the provider.
    # So would the change to the provider's own layout, which NCHW below turns off.
    settings.add_session_config_entry("optimization.disable_specified_optimizers", "TransposeOptimizer")
    if weights:
        folder = str(weights.absolute())
        settings.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    own = {"enableInt64": "1", "enableGraphCapture": str(int(captures)), "preferredLayout": "NCHW"}
    if number := _TAKEN.get("number"):
        own["adapterIndex"] = str(number)
    settings.add_provider_for_devices([device], own)
    return never_freed_in_forks(ort.InferenceSession(graph, settings, enable_fallback=False))


def nodes_on_cpu(session: Any) -> list[tuple[str, str]]:
    """Return the name and the operator of each node that ONNX Runtime has given to the CPU."""
    groups = session.get_provider_graph_assignment_info()
    on_cpu = (group for group in groups if group.ep_name == "CPUExecutionProvider")
    return [(node.name, node.op_type) for group in on_cpu for node in group.get_nodes()]


def allocate(session: Any, shape: Sequence[int], dtype: Any) -> Any:
    """Return a new tensor on the device."""
    return session.create_ortvalue_from_shape_and_type(shape, np.dtype(dtype).type, "webgpu")


def view(session: Any, tensor: Any, shape: Sequence[int], dtype: Any) -> Any:
    """Return the start of a tensor on the device in that shape. The view does not keep the tensor alive."""
    # Only a binding makes a tensor of a buffer's handle.
    binding, name = session.io_binding(), session.get_outputs()[0].name
    binding.bind_output(name, "webgpu", 0, np.dtype(dtype).type, shape, tensor.data_ptr())
    return binding.get_outputs()[0]


def run(session: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """Run a session from arrays or tensors on the device, into such tensors."""
    binding = session.io_binding()
    for port, x in zip(session.get_inputs(), inputs, strict=True):
        binding.bind_ortvalue_input(port.name, on_host(x) if isinstance(x, np.ndarray) else x)
    for port, tensor in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(port.name, tensor)
    session.run_with_iobinding(binding)


def on_host(array: np.ndarray) -> Any:
    return ort.OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"))


def copy(sources: Sequence[Any], targets: Sequence[Any]) -> None:
    """Copy tensors within the device."""
    for source, target in zip(sources, targets, strict=True):
        ort.copy_tensors([source], [target])


def upload(session: Any, array: np.ndarray) -> Any:
    """Return a new tensor on the device, which holds a copy of the array."""
    tensor = allocate(session, array.shape, array.dtype)
    tensor.update_inplace(array)
    return tensor


def download(tensor: Any, dtype: Any) -> np.ndarray:
    """Return a copy of a tensor on the device, once all that writes it has run."""
    array = np.empty(tensor.shape(), dtype)
    ort.copy_tensors([tensor], [on_host(array)])
    return array


def tiny_graph(dtypes: Mapping[str, Any], compute: Callable[..., Sequence[ir.Value]]) -> bytes:
    """Return the model of `compute(builder, *inputs)`, whose inputs have these types and any shapes."""
    op = GraphBuilder()
    inputs = [ir.val(name, ir.DataType.from_numpy(np.dtype(dtype))) for name, dtype in dtypes.items()]
    graph = op.graph(inputs, compute(op, *inputs))
    graph.opset_imports.update({"": OPSET} | {node.domain: 1 for node in graph if node.domain})
    return serialised(ir.Model(graph, ir_version=8))


@contextmanager
def using_device(action: str) -> Iterator[None]:
    """Keep other threads off the device, and turn its errors into a `StageError` with cause and remedy."""
    if not home().is_current:
        raise InputError(
            f"The GPU cannot {action}: it was in use before this process was forked. Fork before loading a "
            "program, or start the process with multiprocessing's `spawn`."
        )
    try:
        with _TURN:
            yield
    except BuildError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base.
        words, failed = str(error).lower(), f"The GPU failed to {action}"
        if isinstance(error, MemoryError) or any(sign in words for sign in _OUT_OF_MEMORY):
            raise StageError(f"{failed}: it ran out of memory. {LESS_DEVICE_MEMORY}") from error
        if any(sign in words for sign in _TOO_LARGE):
            raise StageError(f"{failed}: a tensor is larger than its buffers. {LESS_MEMORY}") from error
        if GUARD in words:
            raise StageError(
                f"{failed}: a tensor is larger than the adapter can bind. Lower prefill_seq_len or ctx_len, "
                "or give smaller images."
            ) from error
        if any(sign in words for sign in _LOST):
            raise StageError(
                f"{failed}: the device was lost. A driver resets a GPU that is full, or busy for too long. "
                "Start again in a new process. If it recurs, lower prefill_seq_len or update the driver."
            ) from error
        if _NO_ADAPTER in words:
            raise StageError(f"{failed}: WebGPU takes none of the adapters. Update the driver.") from error
        raise StageError(f"{failed}: {error}") from error
