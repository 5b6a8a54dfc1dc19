"""A CPU device that puts unreadable pages around each argument, so that any access outside it ends the process."""

from __future__ import annotations

import ctypes
import mmap
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ggjit.backends import Buffer, Bytes, Launch, Recording, get_device
from ggjit.backends.cpu.buffers import HostBuffer
from ggjit.backends.cpu.runtime import CpuDevice, CpuRecording
from ggjit.errors import RangeError, UnsupportedError

FENCE_BYTES = 16 << 20  # on each side: so wide that a row too many does not step over it


def fenced_pages(nbytes: int) -> Bytes:
    """Whole pages with room for `nbytes`, between pages that can be neither read nor written."""
    if sys.platform == "win32":
        raise UnsupportedError("fenced memory needs mprotect, which Windows lacks")
    inner = nbytes + -nbytes % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * FENCE_BYTES, flags=mmap.MAP_PRIVATE), np.uint8)
    for start in (0, FENCE_BYTES + inner):
        if ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(FENCE_BYTES), 0):
            raise UnsupportedError("this system refuses to make pages unreadable")
    return memory[FENCE_BYTES : FENCE_BYTES + inner]


class Fenced(CpuDevice):
    """Runs each kernel twice, on copies of its arguments: all start right after a fence, then all end right before one.

    A copy holds the bytes of one tensor at the sizes of this run, wherever that lies: in an arena, a slab or a mapped
    file. There is no slack, because the CPU's code takes no alignment for granted.
    """

    wants_lengths = True

    def __init__(self) -> None:
        shared = get_device()
        assert isinstance(shared, CpuDevice)
        super().__init__(shared.target)
        self._addresses, self._lock = shared._addresses, shared._lock  # so that no kernel is loaded twice
        self.runs = 0
        self.run_lock = threading.Lock()
        self._regions: dict[int, Bytes] = {}  # for each position among a kernel's arguments

    def record(self, launches: Sequence[Launch]) -> Recording:
        return _FencedRecording(self, launches)

    def fenced_copy(self, position: int, data: Bytes, at_end: bool) -> HostBuffer:
        if position not in self._regions or self._regions[position].size < data.size:
            self._regions[position] = fenced_pages(2 * data.size + 1)
        region = self._regions[position]
        copy = region[region.size - data.size :] if at_end else region[: data.size]
        copy[:] = data
        return HostBuffer(data.size, copy, region.ctypes.data + (region.size - data.size) * at_end)


class _FencedRecording(Recording):
    def __init__(self, device: Fenced, launches: Sequence[Launch]) -> None:
        def alone(launch: Launch) -> CpuRecording:
            return CpuRecording(device, [replace(launch, buffers=tuple((n, 0) for n in range(len(launch.buffers))))])

        self._device, self._launches = device, [(launch, alone(launch)) for launch in launches]

    def run(self, buffers: Sequence[Buffer], values: NDArray[np.int64], threads: int | None = None) -> None:
        bad_index = None
        for launch, recording in self._launches:
            kernel, tasks = max(launch.forms, key=lambda form: values[form[1]])
            if not values[tasks]:
                continue
            arguments = [
                _bytes(buffers[at] if isinstance(at, int) else at, offset, int(values[length]))
                for (at, offset), length in zip(launch.buffers, launch.lengths, strict=True)
            ]
            with self._device.run_lock:
                for at_end in (False, True):
                    copies = [self._device.fenced_copy(n, data, at_end) for n, data in enumerate(arguments)]
                    try:
                        recording.run(copies, values, threads)
                    except RangeError as error:  # the kernels that follow still run, as they do on the CPU
                        bad_index = error
                self._device.runs += 1
                for memory, written in kernel.memories.items():
                    if written and memory.space == "argument":
                        arguments[memory.index][:] = copies[memory.index].array
        if bad_index:
            raise bad_index


def _bytes(buffer: Buffer, offset: int, nbytes: int) -> Bytes:
    assert isinstance(buffer, HostBuffer)
    assert offset + nbytes <= buffer.nbytes, f"{nbytes} bytes at {offset} lie outside a buffer of {buffer.nbytes}"
    return buffer.array[offset : offset + nbytes]
