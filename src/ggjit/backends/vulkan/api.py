"""Calls the system's Vulkan loader through ctypes. Layouts and numbers are vulkan_core.h's, on 64-bit systems."""

import ctypes
import struct
import sys
from ctypes import CFUNCTYPE, c_int32, c_void_p
from functools import cache
from typing import Any

LOADER = {"win32": "vulkan-1.dll", "darwin": "libvulkan.dylib"}.get(sys.platform, "libvulkan.so.1")
VERSION_1_1, VERSION_1_3 = 1 << 22 | 1 << 12, 1 << 22 | 3 << 12
ERRORS = {
    -1: "OUT_OF_HOST_MEMORY", -2: "OUT_OF_DEVICE_MEMORY", -3: "INITIALIZATION_FAILED", -4: "DEVICE_LOST",
    -5: "MEMORY_MAP_FAILED", -9: "INCOMPATIBLE_DRIVER", -10: "TOO_MANY_OBJECTS", -13: "UNKNOWN",
}  # fmt: skip
TYPES = {
    "ApplicationInfo": 0, "InstanceCreateInfo": 1, "DeviceQueueCreateInfo": 2, "DeviceCreateInfo": 3, "SubmitInfo": 4,
    "MemoryAllocateInfo": 5, "FenceCreateInfo": 8, "BufferCreateInfo": 12, "ShaderModuleCreateInfo": 16,
    "PipelineCacheCreateInfo": 17, "PipelineShaderStageCreateInfo": 18, "ComputePipelineCreateInfo": 29,
    "PipelineLayoutCreateInfo": 30, "CommandPoolCreateInfo": 39, "CommandBufferAllocateInfo": 40,
    "CommandBufferBeginInfo": 42, "MemoryBarrier": 46, "Vulkan11Features": 49, "Vulkan11Properties": 50,
    "Vulkan12Features": 51, "Vulkan13Features": 53, "Features2": 1000059000, "Properties2": 1000059001,
    "MemoryProperties2": 1000059006, "MemoryAllocateFlagsInfo": 1000060000, "DriverProperties": 1000196000,
    "FloatControlsProperties": 1000197000, "SubgroupSizeControlProperties": 1000225000,
    "RequiredSubgroupSizeCreateInfo": 1000225001, "MemoryBudgetProperties": 1000237000,
    "BufferDeviceAddressInfo": 1000244001, "ShaderIntegerDotProductProperties": 1000280001,
    "Maintenance4Properties": 1000413001, "CooperativeMatrixFeatures": 1000506000,
    "CooperativeMatrixProperties": 1000506001, "CooperativeMatrixStages": 1000506002,
}  # fmt: skip


class VulkanError(Exception):
    pass


def packed(format: str, *fields: Any) -> Any:
    """C data in the `struct` module's format. A field that is bytes or other such data is passed by its address."""
    fields = tuple(ctypes.create_string_buffer(each) if isinstance(each, bytes) else each for each in fields)
    numbers = [ctypes.addressof(each) if isinstance(each, ctypes.Array) else each for each in fields]
    content = struct.pack(format + "0P", *numbers)
    data: Any = ctypes.create_string_buffer(content, len(content))
    data.fields = fields  # which must live as long
    return data


def info(name: str, format: str = "", *fields: Any, next: Any = 0) -> Any:
    """A structure that begins with its type and the next in its chain."""
    return packed("IP" + format, TYPES[name], next, *fields)


class Instance:
    """Each function is named without its `vk`. Its arguments are integers and pointers, which are all passed alike."""

    def __init__(self) -> None:
        self._find = CFUNCTYPE(c_void_p, c_void_p, ctypes.c_char_p)(("vkGetInstanceProcAddr", ctypes.CDLL(LOADER)))
        self._functions: dict[str, Any] = {}
        self.handle = 0
        application = info("ApplicationInfo", "PIPII", b"ggjit", 0, 0, 0, VERSION_1_3)
        self.handle = self.get("CreateInstance", info("InstanceCreateInfo", "IPIPIP", 0, application, 0, 0, 0, 0), 0)

    def call(self, name: str, *args: Any) -> int:
        """For a function that returns nothing."""
        if name not in self._functions:
            if not (address := self._find(self.handle, f"vk{name}".encode())):
                raise VulkanError(f"the Vulkan loader has no vk{name}")
            result = ctypes.c_uint64 if name.endswith("Address") else c_int32
            self._functions[name] = CFUNCTYPE(result, *[c_void_p] * len(args))(address)
        return self._functions[name](*args)  # type: ignore[no-any-return]

    def check(self, name: str, *args: Any) -> None:
        if (status := self.call(name, *args)) < 0:
            raise VulkanError(f"vk{name} gave VK_ERROR_{ERRORS.get(status, status)}")

    def get(self, name: str, *args: Any) -> int:
        """The handle, count or address that a function writes to its last argument."""
        self.check(name, *args, result := (ctypes.c_uint64 * 1)())
        return int(result[0])

    def list(self, name: str, owner: tuple[int, ...], format: str, blank: bytes = b"") -> list[tuple[Any, ...]]:
        """What a function enumerates. Each element is `blank` at first."""
        call, count = self.call if "QueueFamily" in name else self.check, (ctypes.c_uint32 * 1)()
        call(name, *owner, count, 0)
        size = struct.calcsize(format)
        call(name, *owner, count, found := ctypes.create_string_buffer(blank.ljust(size, b"\0") * count[0]))
        return [*struct.iter_unpack(format, found.raw[: size * count[0]])]


@cache
def instance() -> Instance:
    """It lasts as long as the process."""
    return Instance()
