"""Finds the adapter that programs would run on here, or says what this machine lacks."""

import platform
import sys
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from typing import get_args

from stages.errors import InputError, install_extra
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.gpu.adapter import Adapter, Kind
from stages.lib.targets.gpu.options import ALLOW_SOFTWARE, LARGEST_BUFFER, adapter_number, allows_software
from stages.lib.targets.gpu.vulkan import vulkan_adapters

INSTALL_EXTRA = install_extra("gpu")
INSTALL_DRIVER = "Install the GPU's Vulkan driver and the loader libvulkan.so.1."
USE_SOFTWARE = f"To run on it anyway, set hw.allow_software=true, or {ALLOW_SOFTWARE}=1 in the environment."
_OLDEST_PROVIDER = (0, 5)
_BUILD_ONLY = "A build with until=compile needs no GPU."


def has_provider() -> bool:
    """An older provider counts as none, since its mixture operators are wrong."""
    if find_spec("onnxruntime_ep_webgpu") is None:
        return False
    return tuple(map(int, version("onnxruntime-ep-webgpu").split(".")[:2])) >= _OLDEST_PROVIDER


@cache
def adapters() -> tuple[Adapter, ...]:
    """Return this machine's adapters. They are in the provider's order."""
    if sys.platform == "darwin":
        import psutil

        # The provider exists only for Apple's own chips, whose one GPU shares the processor's memory.
        driver = f"Metal of macOS {platform.mac_ver()[0]}"
        memory = psutil.virtual_memory().total
        return (Adapter("Apple GPU", "integrated", driver, memory, True, LARGEST_BUFFER),)
    return tuple(sorted(vulkan_adapters(), key=lambda adapter: get_args(Kind).index(adapter.kind)))


def usable_adapter(options: RunOptions) -> Adapter:
    """Return the adapter that the provider will take, or raise an `InputError` if nothing may run."""
    if not has_provider():
        raise InputError(
            f"ONNX Runtime's WebGPU provider is missing or too old. {INSTALL_EXTRA} {_BUILD_ONLY}"
        )
    if not (found := adapters()):
        raise InputError(f"This machine has no GPU that Vulkan can see. {INSTALL_DRIVER} {_BUILD_ONLY}")
    if not 0 <= (number := adapter_number(options)) < len(found):
        names = ", ".join(f"{place} for {adapter.name}" for place, adapter in enumerate(found))
        raise InputError(f"hw.device_ids names adapter {number}, which this machine lacks. Give {names}.")
    if (adapter := found[number]).kind == "software" and not allows_software(options):
        which = "The only adapter here" if len(found) == 1 else f"Adapter {number}"
        raise InputError(
            f"{which} is {adapter.name}, which emulates a GPU and is far slower than hw=cpu. "
            f"{INSTALL_DRIVER} {USE_SOFTWARE} {_BUILD_ONLY}"
        )
    return adapter
