"""Asks the Vulkan loader for its adapters. The provider tells nothing about the one that it runs on."""

import ctypes
from collections.abc import Iterator
from ctypes import Structure, byref, c_char, c_int32, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any

from stages.lib.targets.gpu.adapter import Adapter, Kind

_LOADER = "libvulkan.so.1"
_API_1_1 = 1 << 22 | 1 << 12
_KINDS: dict[int, Kind] = {1: "integrated", 2: "discrete", 4: "software"}
_DEVICE_LOCAL = 1
# These are values of VkStructureType.
_APPLICATION, _INSTANCE, _FEATURES, _FLOAT16, _STORAGE16 = 0, 1, 1000059000, 1000082000, 1000083000


def _structure(**fields: Any) -> Any:
    """Declare a C structure. A field named `rest` stands for members that are not used here."""
    return type("Structure", (Structure,), {"_fields_": list(fields.items())})


_CHAINED = {"type": c_int32, "next": c_void_p}
_Application = _structure(**_CHAINED, names=c_void_p * 3, engine_version=c_uint32, api=c_uint32)
_Instance = _structure(**_CHAINED, flags=c_uint32, application=c_void_p, rest=c_uint64 * 4)
_Features = _structure(**_CHAINED, flags=c_uint32 * 55)
_Limits = _structure(earlier=c_uint32 * 7, storage_range=c_uint32, rest=c_uint64 * 128)
_Properties = _structure(
    api=c_uint32,
    driver=c_uint32,
    ids=c_uint32 * 2,
    kind=c_int32,
    name=c_char * 256,
    uuid=c_uint8 * 16,
    limits=_Limits,
)
_Heap = _structure(size=c_uint64, flags=c_uint32)
_Memory = _structure(rest=c_uint8 * 260, count=c_uint32, heaps=_Heap * 16)


def vulkan_adapters() -> Iterator[Adapter]:
    """Yield the adapters in the loader's order. There are none without a loader or a driver."""
    try:
        vulkan = ctypes.CDLL(_LOADER)
    except OSError:
        return
    application, instance, count = _Application(_APPLICATION, api=_API_1_1), c_void_p(), c_uint32()
    request = _Instance(_INSTANCE, application=ctypes.addressof(application))
    if vulkan.vkCreateInstance(byref(request), None, byref(instance)):
        return
    try:
        vulkan.vkEnumeratePhysicalDevices(instance, byref(count), None)
        devices = (c_void_p * count.value)()
        vulkan.vkEnumeratePhysicalDevices(instance, byref(count), devices)
        yield from (_describe(vulkan, c_void_p(device)) for device in devices[: count.value])
    finally:
        vulkan.vkDestroyInstance(instance, None)


def _describe(vulkan: ctypes.CDLL, device: c_void_p) -> Adapter:
    properties, memory, storage = _Properties(), _Memory(), _Features(_STORAGE16)
    arithmetic = _Features(_FLOAT16, ctypes.addressof(storage))
    vulkan.vkGetPhysicalDeviceProperties(device, byref(properties))
    vulkan.vkGetPhysicalDeviceMemoryProperties(device, byref(memory))
    vulkan.vkGetPhysicalDeviceFeatures2(device, byref(_Features(_FEATURES, ctypes.addressof(arithmetic))))
    return Adapter(
        name=properties.name.decode(errors="replace"),
        kind=_KINDS.get(properties.kind, "virtual"),
        driver=f"Vulkan driver {properties.driver:#x}",
        memory_bytes=max(heap.size for heap in memory.heaps[: memory.count] if heap.flags & _DEVICE_LOCAL),
        # WebGPU wants 16-bit floats in arithmetic, in storage buffers and in uniform buffers.
        has_fp16=all((arithmetic.flags[0], *storage.flags[:2])),
        binding_bytes=properties.limits.storage_range,
    )
