"""Opens graphs on Qualcomm's provider for ONNX Runtime, which compiles them or loads what it has compiled."""

import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from stages.lib.runtime.forks import never_freed_in_forks
from stages.lib.targets.shared.host import ort

_ERRORS, _FATAL_ONLY = 3, 4
_STDOUT = 1
_TURN = threading.Lock()
"""The provider hands a shared binary from one session to the next through a variable of the process."""


@cache
def _device() -> tuple[Any, str]:
    """Register the provider. Return the device that it offers, and the path of its library for the NPU."""
    import onnxruntime_qnn as qnn

    ort.disable_telemetry_events()
    ort.set_default_logger_severity(_FATAL_ONLY)
    if not any(device.ep_name == qnn.get_ep_name() for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
    offered = [device for device in ort.get_ep_devices() if device.ep_name == qnn.get_ep_name()]
    if not offered:
        raise RuntimeError("The provider finds neither an NPU nor an emulator on this machine.")
    npus = [device for device in offered if device.device.type == ort.OrtHardwareDeviceType.NPU]
    return (npus or offered)[0], qnn.get_qnn_htp_path()


def open_graph(
    graph: Path | bytes, options: Mapping[str, str], entries: Mapping[str, str], *, logs: bool = False
) -> Any:
    """Return an `InferenceSession`. The `options` are the provider's, and the `entries` the session's."""
    (device, library), settings = _device(), ort.SessionOptions()
    settings.log_severity_level = _ERRORS if logs else _FATAL_ONLY
    settings.intra_op_num_threads = 1
    for key, value in entries.items():
        settings.add_session_config_entry(key, value)
    settings.add_provider_for_devices([device], {"backend_path": library, **options})
    with _without_stdout():
        return never_freed_in_forks(ort.InferenceSession(graph, settings, enable_fallback=False))


def sharing(number: int, count: int) -> dict[str, str]:
    """Return the entries for one of `count` sessions, opened in turn, whose graphs lie in one binary."""
    is_last = number == count - 1
    return {"ep.share_ep_contexts": "1", "ep.stop_share_ep_contexts": str(int(is_last))} if count > 1 else {}


def load_binary(pieces: Sequence[Path], options: Mapping[str, str]) -> list[Any]:
    """Return a session for each of the compiled pieces of one binary, which is loaded once for all."""
    with _TURN:
        return [open_graph(path, options, sharing(n, len(pieces))) for n, path in enumerate(pieces)]


@contextmanager
def _without_stdout() -> Iterator[None]:
    """The emulator prints a line as it starts, which would land in a command's JSON or its answer."""
    sys.stdout.flush()
    kept = os.dup(_STDOUT)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDOUT)
        yield
    finally:
        os.dup2(kept, _STDOUT)
        os.close(kept)
