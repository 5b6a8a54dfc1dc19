"""Asks Vulkan, Metal or DXGI how much GPU memory this process may still use, which wgpu does not say.

Past that budget an allocation still succeeds, and the system pages the GPU's memory in and out at every token.
"""

import ctypes
import itertools
import struct
import sys
import uuid
from ctypes import c_char_p, c_int32, c_uint32, c_uint64, c_void_p, create_string_buffer, pointer
from functools import cache, partial
from typing import Any

from wgpu.backends.wgpu_native._ffi import ffi, lib

from ggjit.backends.gpu import Budget

VULKAN_LOADER = {"win32": "vulkan-1.dll", "darwin": "libvulkan.dylib"}.get(sys.platform, "libvulkan.so.1")
IDXGI_FACTORY_1 = uuid.UUID("770aae78-f26f-4dba-a829-253c83d1b387").bytes_le
IDXGI_ADAPTER_3 = uuid.UUID("645967a4-1392-4310-a798-8053ce3e93fd").bytes_le


def budget_of(device: Any, twins_before: int) -> Budget | None:
    """`twins_before` counts the earlier adapters with the same API and PCI ids. None if the system does not say."""
    info = device.adapter.info
    ids = info["vendor_id"], info["device_id"]
    try:
        if info["backend_type"] == "Metal":
            return _metal(_metal_device(device))
        if info["backend_type"] == "Vulkan":
            return _vulkan(ids, info["adapter_type"] == "DiscreteGPU")[twins_before]
        return _dxgi(ids)[twins_before]
    except (OSError, IndexError):
        return None


def _metal_device(device: Any) -> int:
    return int(ffi.cast("uintptr_t", lib.wgpuDeviceGetNativeMetalDevice(device._internal)))


def _metal(device: int) -> Budget | None:
    objc = ctypes.CDLL("/usr/lib/libobjc.A.dylib")
    selector = ctypes.cast(objc.sel_registerName, ctypes.CFUNCTYPE(c_void_p, c_char_p))
    send = ctypes.cast(objc.objc_msgSend, ctypes.CFUNCTYPE(c_uint64, c_void_p, c_void_p))
    most, used = selector(b"recommendedMaxWorkingSetSize"), selector(b"currentAllocatedSize")
    return (lambda: (send(device, most), send(device, used))) if device else None


@cache
def _vulkan_gpus() -> tuple[Any, list[c_void_p]]:
    """The loader and its physical devices, in an instance that lasts as long as the process."""
    vulkan, instance, count = ctypes.CDLL(VULKAN_LOADER), c_void_p(), c_uint32()
    application = create_string_buffer(struct.pack("=44xI", 1 << 22 | 1 << 12))  # VkApplicationInfo: version 1.1
    create = struct.pack("=I20xQ32x", 1, ctypes.addressof(application))  # VkInstanceCreateInfo
    if vulkan.vkCreateInstance(create, None, pointer(instance)) or not hasattr(vulkan, "vkGetPhysicalDeviceFeatures2"):
        raise OSError("there is no Vulkan 1.1")
    vulkan.vkEnumeratePhysicalDevices(instance, pointer(count), None)
    gpus = (c_void_p * count.value)()
    vulkan.vkEnumeratePhysicalDevices(instance, pointer(count), gpus)
    return vulkan, [c_void_p(gpu) for gpu in gpus if gpu]


def _vulkan(ids: tuple[int, int], discrete: bool) -> list[Budget]:
    vulkan, gpus = _vulkan_gpus()

    def matches(gpu: c_void_p) -> bool:
        vulkan.vkGetPhysicalDeviceProperties(gpu, properties := create_string_buffer(824))
        version, *own = struct.unpack_from("=I4xII", properties)
        return tuple(own) == ids and version >= 1 << 22 | 1 << 12

    def budget(gpu: c_void_p) -> tuple[int, int | None]:
        # VkPhysicalDeviceMemoryBudgetPropertiesEXT, chained to VkPhysicalDeviceMemoryProperties2. A driver without
        # VK_EXT_memory_budget passes over the first, and leaves its zeros.
        extension = create_string_buffer(struct.pack("=I", 1000237000), 272)
        memory = create_string_buffer(struct.pack("=I4xQ", 1000059006, ctypes.addressof(extension)), 536)
        vulkan.vkGetPhysicalDeviceMemoryProperties2(gpu, memory)
        (count,) = struct.unpack_from("=I", memory, 276)
        heaps = dict(enumerate(struct.iter_unpack("=QI4x", memory.raw[280:][: 16 * count])))  # size and flags
        if discrete:  # its other device-local heap is the small window that the host can map
            heaps = dict([max(heaps.items(), key=lambda heap: (heap[1][1] & 1, heap[1][0]))])
        budgets, used = (struct.unpack_from("=16Q", extension, at) for at in (16, 144))
        if not any(budgets):
            return sum(size for size, _ in heaps.values()), None
        return sum(min(budgets[n], size) for n, (size, _) in heaps.items()), sum(used[n] for n in heaps)

    return [partial(budget, gpu) for gpu in gpus if matches(gpu)]


def _dxgi(ids: tuple[int, int]) -> list[Budget]:
    def call(instance: c_void_p, slot: int, *args: Any) -> bool:
        """Calls a COM method by its place in the interface's table, and says whether it succeeded."""
        table = ctypes.cast(instance, ctypes.POINTER(ctypes.POINTER(c_void_p)))[0]
        return bool(ctypes.CFUNCTYPE(c_int32, *[c_void_p] * (1 + len(args)))(table[slot])(instance, *args) >= 0)

    def budget(adapter: c_void_p) -> tuple[int, int | None]:
        call(adapter, 14, 0, 0, memory := (c_uint64 * 4)())  # QueryVideoMemoryInfo of node 0's local memory
        return memory[0], memory[1]

    factory, found = c_void_p(), list[Budget]()
    if ctypes.CDLL("dxgi.dll").CreateDXGIFactory1(IDXGI_FACTORY_1, pointer(factory)) < 0:
        raise OSError("there is no DXGI")
    for index in itertools.count():
        first, third, description = c_void_p(), c_void_p(), create_string_buffer(304)
        if not call(factory, 12, index, pointer(first)):  # EnumAdapters1
            break
        call(first, 8, description)  # GetDesc
        if struct.unpack_from("=II", description, 256) == ids and call(first, 0, IDXGI_ADAPTER_3, pointer(third)):
            found.append(partial(budget, third))
    return found
