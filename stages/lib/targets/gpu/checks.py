"""Tells `doctor` whether the provider is installed, which adapters there are, and whether one computes."""

from collections.abc import Iterator
from importlib.metadata import version

from stages.errors import BuildError
from stages.lib.runtime.options import RunOptions
from stages.lib.sizes import format_size
from stages.lib.targets.checks import Check
from stages.lib.targets.gpu import discovery
from stages.lib.targets.gpu.adapter import Adapter
from stages.lib.targets.gpu.options import adapter_number, allows_software

_PROVIDER, _ADAPTER, _TRIAL = "The WebGPU provider", "An adapter", "A product on the adapter"


def checks(options: RunOptions) -> Iterator[Check]:
    """What is missing is only a warning, since a build can do without it."""
    if discovery.has_provider():
        yield Check(_PROVIDER, "ok", f"Version {version('onnxruntime-ep-webgpu')} is installed.")
    else:
        yield Check(_PROVIDER, "warning", "It is missing or too old.", discovery.INSTALL_EXTRA)
    if not (adapters := discovery.adapters()):
        yield Check(_ADAPTER, "warning", "Vulkan sees no GPU.", discovery.INSTALL_DRIVER)
    for number, adapter in enumerate(adapters):
        is_refused = (
            number == adapter_number(options) and adapter.kind == "software" and not allows_software(options)
        )
        remedy = f"{discovery.INSTALL_DRIVER} {discovery.USE_SOFTWARE}" if is_refused else None
        yield Check(f"Adapter {number}", "warning" if is_refused else "ok", _finding(adapter), remedy)
    yield _trial(options)


def _finding(adapter: Adapter) -> str:
    floats = "has fp16" if adapter.has_fp16 else "lacks fp16"
    memory = format_size(adapter.memory_bytes)
    return f"{adapter.name} is {adapter.kind}, with {memory} and {adapter.driver}. It {floats}."


def _trial(options: RunOptions) -> Check:
    try:
        adapter = discovery.usable_adapter(options)
    except BuildError:
        return Check(_TRIAL, "skipped", "It needs the provider and an adapter.")
    import numpy as np

    from stages.lib.targets.gpu.provider import load, take_adapter, tiny_graph, using_device

    x, remedy = np.arange(16, dtype=np.float32).reshape(4, 4), "Update the GPU's driver."
    try:
        with using_device("multiply two matrices"):
            take_adapter(adapter_number(options))
            (square,) = load(tiny_graph({"x": x.dtype}, lambda op, x: [op.MatMul(x, x)])).run(None, {"x": x})
    except BuildError as error:
        return Check(_TRIAL, "failed", f"It fails on {adapter.name}.", remedy, str(error))
    if not np.array_equal(square, x @ x):
        return Check(_TRIAL, "failed", f"It is wrong on {adapter.name}.", remedy)
    return Check(_TRIAL, "ok", f"It is right on {adapter.name}, which programs will run on.")
