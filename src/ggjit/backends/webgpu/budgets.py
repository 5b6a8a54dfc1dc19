"""Asks Vulkan, Metal or DXGI how much GPU memory this process may still use, which wgpu does not say.

Past that budget an allocation still succeeds, and the system pages the GPU's memory in and out at every token.
"""

import ctypes
import itertools
import struct
import uuid
from ctypes import c_char_p, c_int32, c_uint64, c_void_p, create_string_buffer, pointer
from functools import partial
from typing import Any

from wgpu.backends.wgpu_native._ffi import ffi, lib

from ggjit.backends.gpu import Budget
from ggjit.backends.vulkan.api import VulkanError
from ggjit.backends.vulkan.physical import physical_devices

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
            twins = [each.budget for each in physical_devices() if each.ids == ids]
            return twins[twins_before % max(len(twins), 1)]  # wgpu lists a card once for each of its drivers
        return _dxgi(ids)[twins_before]
    except (OSError, IndexError, VulkanError):
        return None


def _metal_device(device: Any) -> int:
    return int(ffi.cast("uintptr_t", lib.wgpuDeviceGetNativeMetalDevice(device._internal)))


def _metal(device: int) -> Budget | None:
    objc = ctypes.CDLL("/usr/lib/libobjc.A.dylib")
    selector = ctypes.cast(objc.sel_registerName, ctypes.CFUNCTYPE(c_void_p, c_char_p))
    send = ctypes.cast(objc.objc_msgSend, ctypes.CFUNCTYPE(c_uint64, c_void_p, c_void_p))
    most, used = selector(b"recommendedMaxWorkingSetSize"), selector(b"currentAllocatedSize")
    return (lambda: (send(device, most), send(device, used))) if device else None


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
