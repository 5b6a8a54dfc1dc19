"""The memory behind the KV cache: a buffer for each of its tensors, which grows and shrinks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from ggjit.backends import Buffer, Device
from ggjit.backends.device import Bytes
from ggjit.errors import OutOfMemoryError
from ggjit.runtime.kv_cache import FIRST_SIZES, CacheSpec, Pool

# Threads, compilers and Python need memory too. They are left an eighth of what the cache could take, and at least
# this, or a quarter if that is less.
HEADROOM = 256 << 20


class Store(Protocol):
    """What a `BlockManager` needs of its buffers, which may be in other processes. See `CacheBuffers`."""

    def resize(self, pool: Pool, size: int, headroom: bool) -> None: ...

    def copy(self, pool: Pool, source: int, target: int, count: int) -> None: ...

    def read(self, pool: Pool, numbers: Sequence[int]) -> Bytes: ...

    def write(self, pool: Pool, numbers: Sequence[int], data: Bytes) -> object: ...


class CacheBuffers:
    """A buffer for each state, on its layer's device."""

    def __init__(self, states: Mapping[CacheSpec, Device]) -> None:
        self.states, self.sizes = states, dict(FIRST_SIZES)
        self.buffers = [
            device.allocate_unpooled(self.sizes[state.pool] * state.nbytes) for state, device in states.items()
        ]
        self._spare: dict[Pool, list[Buffer]] = {}  # room for a grown pool to shrink in, however full the memory is
        for nbytes, device, buffer in self._of("slots"):
            device.write(buffer, np.zeros(nbytes, np.uint8))

    def resize(self, pool: Pool, size: int, headroom: bool) -> None:
        """Keeps the first `size` pages or slots. If there is no memory for more, it gives back what it has taken."""
        if size <= (old := self.sizes[pool]):
            self.sizes[pool] = size
            if size == FIRST_SIZES[pool]:
                self._spare.pop(pool, None)
            return self._reallocate(pool, size)
        if pool not in self._spare:
            largest = {device: nbytes for nbytes, device, _ in sorted(self._of(pool), key=lambda each: each[0])}
            self._spare[pool] = [device.allocate_unpooled(FIRST_SIZES[pool] * n) for device, n in largest.items()]
        self._check_room(pool, size - old, headroom)
        try:
            self._reallocate(pool, size)
        except OutOfMemoryError:
            with contextlib.suppress(OutOfMemoryError):
                self._reallocate(pool, old)
            raise
        self.sizes[pool] = size

    def copy(self, pool: Pool, source: int, target: int, count: int) -> None:
        for nbytes, device, buffer in self._of(pool):
            device.write(buffer, device.read(buffer, count * nbytes, source * nbytes), target * nbytes)

    def read(self, pool: Pool, numbers: Sequence[int]) -> Bytes:
        """The content of these pages or slots, layer by layer."""
        parts = (device.read(buffer, n, at * n) for n, device, buffer in self._of(pool) for at in numbers)
        return np.concatenate([np.empty(0, np.uint8), *parts])

    def write(self, pool: Pool, numbers: Sequence[int], data: Bytes) -> Bytes:
        """The inverse of `read`. It returns the rest of `data`, which is for the stages that follow."""
        for nbytes, device, buffer in self._of(pool):
            for at in numbers:
                device.write(buffer, data[:nbytes], at * nbytes)
                data = data[nbytes:]
        return data

    def _of(self, pool: Pool) -> Iterator[tuple[int, Device, Buffer]]:
        for (state, device), buffer in zip(self.states.items(), self.buffers, strict=True):
            if state.pool == pool:
                yield state.nbytes, device, buffer

    def _reallocate(self, pool: Pool, size: int) -> None:
        """One layer at a time, so that little is held twice."""
        for at, (state, device) in enumerate(self.states.items()):
            if state.pool == pool and self.buffers[at].nbytes != size * state.nbytes:
                self.buffers[at] = device.reallocate(self.buffers[at], size * state.nbytes)

    def _check_room(self, pool: Pool, more: int, headroom: bool) -> None:
        """Asks first, since a system that overcommits would grant the memory and then kill the process."""
        for device in dict.fromkeys(device for _, device, _ in self._of(pool)):
            if (free := device.free_bytes()) is None:
                continue
            units = [nbytes for nbytes, its, _ in self._of(pool) if its is device]
            own = [buffer for its, buffer in zip(self.states.values(), self.buffers, strict=True) if its is device]
            total = free + sum(buffer.nbytes for buffer in own)
            spare = max(total // 8, min(HEADROOM, total // 4)) if headroom else 0
            if more * sum(units) + self.sizes[pool] * max(units) + spare > free:
                raise OutOfMemoryError(f"{device} has only {free:,} bytes free")
