"""Buffers. Small ones are cut from shared blocks, since a driver may allow only 4,096 allocations."""

from __future__ import annotations

import ctypes
import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ggjit.backends.device import Buffer, Bytes
from ggjit.backends.gpu import BUDGETED_BYTES, padded
from ggjit.backends.vulkan.api import VulkanError, info, packed
from ggjit.backends.vulkan.physical import PhysicalDevice

LOCAL, MAPPED, CACHED = 0x1, 0x6, 0x8  # a memory type's flags; mapped memory is also coherent
USAGE = 0x1 | 0x2 | 0x20 | 0x20000  # the source or target of a copy, storage, and use by address
BY_ADDRESS = 0x2
LEAST_SLOT, SLOTS, BLOCK_BYTES = 256, 1024, 4 << 20  # a shared block has at most so many slots and bytes


@dataclass(frozen=True, eq=False)
class Block:
    """One allocation, and the VkBuffer that covers it."""

    handle: int
    memory: int
    address: int
    mapped: Bytes | None


@dataclass(eq=False)
class VulkanBuffer(Buffer):
    block: Block
    start: int

    @property
    def address(self) -> int:
        return self.block.address + self.start


class Allocator:
    """`when_idle` calls a function once the device is using no buffer that is dead."""

    def __init__(self, gpu: PhysicalDevice, device: int, when_idle: Callable[[Callable[[], None]], None]) -> None:
        self._gpu, self._device, self._when_idle = gpu, device, when_idle
        self._types, self._heaps = gpu.memory()
        self._slots = defaultdict[int, list[tuple[Block, int]]](list)  # the free ones, by size
        self._blocks = set[Block]()

    def allocate(self, nbytes: int, may_page: bool) -> VulkanBuffer:
        # The host may be unable to map the memory that the firmware has set aside for an integrated GPU.
        flags = [LOCAL, *[MAPPED] * may_page] if self._gpu.kind == "discrete" else [LOCAL | MAPPED, LOCAL, MAPPED]
        if nbytes >= BUDGETED_BYTES:
            buffer = VulkanBuffer(nbytes, self.block(padded(nbytes), flags), 0)
            release = partial(self.free, buffer.block)
        else:
            size = max(1 << (padded(nbytes) - 1).bit_length(), LEAST_SLOT)
            if not (slots := self._slots[size]):
                block = self.block(total := min(SLOTS * size, BLOCK_BYTES), flags)
                slots += [(block, start) for start in range(0, total, size)]
            buffer = VulkanBuffer(nbytes, *slots.pop())
            release = partial(slots.append, (buffer.block, buffer.start))
        weakref.finalize(buffer, self._when_idle, release).atexit = False
        return buffer

    def block(self, nbytes: int, choices: Sequence[int]) -> Block:
        """In the first kind of memory that has room, of those with all the flags of one of `choices`."""
        vk, device = self._gpu.vk, self._device
        if len(self._blocks) >= self._gpu.most_allocations:
            raise VulkanError(f"the driver allows {len(self._blocks):,} allocations: VK_ERROR_TOO_MANY_OBJECTS")
        handle = vk.get("CreateBuffer", device, info("BufferCreateInfo", "IQIIIP", 0, nbytes, USAGE, 0, 0, 0), 0)
        memory = 0
        try:
            vk.call("GetBufferMemoryRequirements", device, handle, needs := packed("24x"))
            size, _, allowed = struct.unpack_from("QQI", needs)
            memory, flags = self._memory(size, allowed, choices)
            vk.check("BindBufferMemory", device, handle, memory, 0)
            mapped = None
            if flags & MAPPED:
                at = vk.get("MapMemory", device, memory, 0, nbytes, 0)
                mapped = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(at))
            address = vk.call("GetBufferDeviceAddress", device, info("BufferDeviceAddressInfo", "Q", handle))
        except BaseException:
            self.free(Block(handle, memory, 0, None))
            raise
        self._blocks.add(block := Block(handle, memory, address, mapped))
        return block

    def _memory(self, size: int, allowed: int, choices: Sequence[int]) -> tuple[int, int]:
        failure = VulkanError("no type of memory suits a buffer")
        by_address = info("MemoryAllocateFlagsInfo", "II", BY_ADDRESS, 0)
        for wanted in choices:
            for number, (flags, heap) in enumerate(self._types):
                # Flags past CACHED mark memory that needs features of its own.
                if allowed >> number & 1 and flags & wanted == wanted and flags < 2 * CACHED:
                    if wanted & LOCAL and not self._has_room(heap, size, is_last=wanted == choices[-1]):
                        failure = VulkanError("its heap is full: VK_ERROR_OUT_OF_DEVICE_MEMORY")
                        continue
                    try:
                        request = info("MemoryAllocateInfo", "QI", size, number, next=by_address)
                        return self._gpu.vk.get("AllocateMemory", self._device, request, 0), wanted
                    except VulkanError as error:
                        failure = error
        raise failure

    def _has_room(self, heap: int, size: int, is_last: bool) -> bool:
        """An integrated GPU may have a small heap of its own, which its driver would page once it is full."""
        if heap not in self._heaps or size > self._heaps[heap][0]:
            return False
        _, budget, used = (0, 0, 0) if is_last else self._gpu.memory()[1][heap]
        return not budget or used + size <= budget

    def free(self, block: Block) -> None:
        self._blocks.discard(block)
        self._gpu.vk.call("DestroyBuffer", self._device, block.handle, 0)
        self._gpu.vk.call("FreeMemory", self._device, block.memory, 0)
