"""Buffers in the host's memory."""

from __future__ import annotations

import mmap
from functools import cached_property

import numpy as np

from ggjit.backends.device import SERIALS, Buffer, Bytes
from ggjit.backends.mappings import MappedFile
from ggjit.system import machine

HUGE_BYTES = 8 << 20  # a smaller buffer would waste too much of its last huge page


class HostBuffer(Buffer):
    def __init__(self, nbytes: int, array: Bytes, address: int, mapped: tuple[mmap.mmap, int] | None = None) -> None:
        self.nbytes, self.serial, self.array, self.address, self.mapped = nbytes, next(SERIALS), array, address, mapped
        self.file = mapped[0] if mapped and isinstance(mapped[0], MappedFile) else None
        # A recording rebinds an argument when this changes. The serial tells apart files mapped at one address.
        self.place = (address, self.serial) if self.file else address

    @cached_property
    def view(self) -> memoryview:
        return self.array.data


def host_buffer(array: Bytes, mapped: tuple[mmap.mmap, int] | None = None) -> HostBuffer:
    return HostBuffer(array.size, array, array.ctypes.data, mapped)


class OwnMapping(HostBuffer):
    """A buffer that can be resized. All that depends on its address is derived at need, so Ctrl-C leaves none stale."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.serial, self.mapped, self.file = nbytes, next(SERIALS), None, None
        self._memory = machine.map_memory(nbytes, huge=nbytes >= HUGE_BYTES)

    @cached_property
    def array(self) -> Bytes:  # type: ignore[override]
        return np.frombuffer(self._memory, np.uint8, self.nbytes)

    @cached_property
    def address(self) -> int:  # type: ignore[override]
        return self.array.ctypes.data

    @cached_property
    def place(self) -> int:  # type: ignore[override]
        return self.address

    def resize(self, nbytes: int) -> None:
        """Raises BufferError while anything else has a view of it."""
        for name in ("place", "address", "view", "array"):
            vars(self).pop(name, None)
        self.nbytes = min(self.nbytes, nbytes)
        machine.remap_memory(self._memory, nbytes, huge=nbytes >= HUGE_BYTES)
        self.nbytes = nbytes
