"""A wrapper for any device that detects kernels which leave part of an output unwritten, or write outside it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit.backends import Buffer, Bytes, Device, DeviceInfo, Launch, Recording
from ggjit.lang import Kernel

GUARD = 256  # bytes on each side: a multiple of every device's alignment for a binding
WORD = 4  # some devices copy only whole words


class StrayWriteError(AssertionError):
    """A kernel wrote outside a buffer."""


def _total(nbytes: int) -> int:
    return GUARD + nbytes + -nbytes % WORD + GUARD


@dataclass(eq=False)
class _Padded(Buffer):
    inner: Buffer
    poison: int  # 16 bits

    @property
    def total(self) -> int:
        return _total(self.nbytes)

    def poisoned(self, nbytes: int) -> Bytes:
        return np.full(nbytes // 2, self.poison, "<u2").view(np.uint8)


def _padded(buffer: Buffer) -> _Padded:
    assert isinstance(buffer, _Padded)
    return buffer


class Guarded(Device):
    """Each new buffer is filled with NaNs, and so is a margin on either side that every run must leave as it was.

    A kernel that skips an element, or uses one from the margin, then gives a NaN.
    """

    def __init__(self, inner: Device, falls_back: bool = False) -> None:
        self.falls_back = falls_back  # by default no op moves to the CPU, since it is this device that is being tested
        self.inner, self.name, self.caps, self.bindings = inner, inner.name, inner.caps, inner.bindings
        self.arena_bytes = 0  # so that temporaries have margins too
        self.wants_lengths = inner.wants_lengths
        self.launches = 0
        self.kernels: set[str] = set()  # digests
        # Each is a NaN in every float type. They differ, so that copying from one margin to another is seen.
        self._poisons = itertools.cycle(n % 2 << 15 | 0x7FF1 + n % 15 for n in range(30))

    def info(self) -> DeviceInfo:
        return self.inner.info()

    def bindings_for(self, nbytes: int) -> int:
        return self.inner.bindings_for(_total(nbytes))

    def allocate(self, nbytes: int, lasting: bool = False) -> Buffer:
        return self._filled(nbytes, np.empty(0, np.uint8))

    def upload(self, data: Bytes) -> Buffer:
        return self._filled(data.size, data)

    def _filled(self, nbytes: int, start: Bytes) -> Buffer:
        buffer = _Padded(nbytes, self.inner.allocate(_total(nbytes)), next(self._poisons))
        image = buffer.poisoned(buffer.total)
        image[GUARD : GUARD + start.size] = start
        self.inner.write(buffer.inner, image)
        return buffer

    def write(self, buffer: Buffer, data: Bytes, offset: int = 0) -> None:
        self.inner.write(_padded(buffer).inner, data, GUARD + offset)

    def read(self, buffer: Buffer, nbytes: int, offset: int = 0) -> Bytes:
        return self.inner.read(_padded(buffer).inner, nbytes, GUARD + offset)

    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None:
        self.write(target, self.read(source, nbytes))

    def compile(self, kernel: Kernel) -> Any:
        self.kernels.add(kernel.digest)
        return self.inner.compile(kernel)

    def source(self, kernel: Kernel) -> str:
        return self.inner.source(kernel)

    def record(self, launches: Sequence[Launch]) -> Recording:
        return _Watched(self, launches)

    def check_margins(self, buffer: Buffer) -> None:
        padded = _padded(buffer)
        last_word = GUARD + padded.nbytes // WORD * WORD
        for start, stop in ((0, GUARD), (last_word, padded.total)):
            found = self.inner.read(padded.inner, stop - start, start)
            changed = np.flatnonzero(found != padded.poisoned(stop - start)) + start - GUARD
            if len(strays := changed[(changed < 0) | (changed >= padded.nbytes)]):
                raise StrayWriteError(f"a kernel wrote byte {strays[0]} of a buffer of {padded.nbytes} bytes")


class _Watched(Recording):
    def __init__(self, device: Guarded, launches: Sequence[Launch]) -> None:
        def shifted(launch: Launch) -> Launch:
            places = [
                (at if isinstance(at, int) else _padded(at).inner, GUARD + offset) for at, offset in launch.buffers
            ]
            return replace(launch, buffers=tuple(places))

        self._device, self._tasks = device, [tasks for launch in launches for _, tasks in launch.forms]
        self._own = {at for launch in launches for at, _ in launch.buffers if isinstance(at, Buffer)}
        self._inner = device.inner.record([shifted(launch) for launch in launches])

    def run(self, buffers: Sequence[Buffer], values: NDArray[np.int64], threads: int | None = None) -> None:
        self._device.launches += int(np.count_nonzero(values[self._tasks]))
        try:
            self._inner.run([_padded(buffer).inner for buffer in buffers], values, threads)
        finally:  # a bad index must be an error and write nothing astray, both
            for buffer in {*self._own, *buffers}:
                self._device.check_margins(buffer)
