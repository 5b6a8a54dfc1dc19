"""Buffers, compiled kernels and recordings on the CPU."""

from __future__ import annotations

import array as arrays
import ctypes
import mmap
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit.backends.cpu import sigbus
from ggjit.backends.cpu.buffers import HostBuffer, OwnMapping, host_buffer
from ggjit.backends.cpu.pool import pool
from ggjit.backends.cpu.render import Renderer
from ggjit.backends.cpu.target import Target, host
from ggjit.backends.cpu.thread_tuner import ThreadTuner
from ggjit.backends.device import Buffer, Bytes, Device, DeviceInfo, Launch, Recording, check_status
from ggjit.backends.device_spec import DeviceSpec
from ggjit.backends.mappings import MappedFile, reading
from ggjit.errors import DeviceError, OutOfMemoryError
from ggjit.lang import Kernel
from ggjit.system import machine, process
from ggjit.system.kernel_cache import cached

CACHE_LINE = 64
SLAB_BYTES = 64 << 20
STEP_WORDS = 4  # as %step in runner.ll


def _host(buffer: Buffer) -> HostBuffer:
    assert isinstance(buffer, HostBuffer)
    return buffer


def _reading(buffer: Buffer) -> AbstractContextManager[None]:
    return reading(file) if (file := _host(buffer).file) else nullcontext()


default_threads: ContextVar[int | None] = ContextVar("threads", default=None)  # for a run that names no count


def _no_room(nbytes: int) -> OutOfMemoryError:
    return OutOfMemoryError(f"the CPU's memory has no room for {nbytes:,} more bytes")


class CpuDevice(Device):
    maps_files = True

    def __init__(self, target: Target) -> None:
        self.name, self.target, self.caps = "cpu", target, target.caps
        self.use_threads(None)
        self._addresses: dict[str, int] = {}
        self._lock = process.rlock()
        self._slab: weakref.ref[mmap.mmap] | None = None
        self._slab_used = 0

    def use_threads(self, count: int | None) -> None:
        self.thread_counts = [count] if count else machine.thread_counts()
        self.threads = self.thread_counts[-1]

    def info(self) -> DeviceInfo:
        limits = {"threads": self.threads, "vector_bits": 32 * self.caps.lanes}
        features = (*sorted(self.caps.features), *filter(None, [self.target.dot]))
        return DeviceInfo(self.name, f"{self.target.cpu} ({self.target.triple})", "cpu", limits, features)

    def free_bytes(self) -> int | None:
        return machine.free_memory()

    def allocate(self, nbytes: int, lasting: bool = False) -> Buffer:
        try:
            if lasting and nbytes <= SLAB_BYTES // 2:
                return host_buffer(self._from_slab(nbytes))
            if lasting:
                return self.allocate_unpooled(nbytes)
            array = np.empty(nbytes + CACHE_LINE, np.uint8)
        except (MemoryError, OSError, OverflowError, ValueError):
            raise _no_room(nbytes) from None
        # This is several times as fast as `array.ctypes.data`.
        address = ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
        start = -address % CACHE_LINE
        return HostBuffer(nbytes, array[start : start + nbytes], address + start)

    def allocate_unpooled(self, nbytes: int) -> Buffer:
        """A mapping of its own, since malloc keeps freed blocks of up to 32 MiB."""
        try:
            return OwnMapping(nbytes)
        except (MemoryError, OSError, OverflowError):
            raise _no_room(nbytes) from None

    def reallocate(self, buffer: Buffer, nbytes: int) -> Buffer:
        if sys.platform == "linux" and isinstance(buffer, OwnMapping):
            with suppress(BufferError, OSError, OverflowError):
                buffer.resize(nbytes)
                return buffer
        return super().reallocate(buffer, nbytes)

    def _from_slab(self, nbytes: int) -> Bytes:
        """Packs small weights into shared huge pages, in load order. A slab is freed with the last buffer in it."""
        with self._lock:
            slab = self._slab() if self._slab else None
            if slab is None or self._slab_used + nbytes > SLAB_BYTES:
                if slab is not None:  # or its last huge page would be partly wasted: up to 3% of a model
                    end = self._slab_used + -self._slab_used % mmap.PAGESIZE
                    machine.release_pages(slab, end, SLAB_BYTES - end)
                slab = machine.map_memory(SLAB_BYTES, huge=True)
                self._slab, self._slab_used = weakref.ref(slab), 0
            array = np.frombuffer(slab, np.uint8, nbytes, self._slab_used)
            self._slab_used += nbytes + -nbytes % CACHE_LINE
            return array

    def adopt(self, mapping: mmap.mmap, offset: int, nbytes: int) -> Buffer:
        self.watch(mapping)
        return host_buffer(np.frombuffer(mapping, np.uint8, nbytes, offset), (mapping, offset))

    def watch(self, mapping: mmap.mmap) -> None:
        if isinstance(mapping, MappedFile):
            sigbus.guard(mapping)

    def write_indices(self, buffer: Buffer, numbers: list[int]) -> None:
        _host(buffer).view[: 4 * len(numbers)].cast("i")[:] = arrays.array("i", numbers)

    def floats(self, buffer: Buffer, first: int, count: int) -> memoryview:
        return _host(buffer).view[4 * first : 4 * (first + count)].cast("f")  # type: ignore[return-value]

    def done_reading(self, buffer: Buffer) -> None:
        if mapped := _host(buffer).mapped:
            machine.release_pages(*mapped, buffer.nbytes)

    def done_compiling(self) -> None:
        machine.release_code("libllvmlite")

    def write(self, buffer: Buffer, data: Bytes, offset: int = 0) -> None:
        _host(buffer).array[offset : offset + data.size] = data

    def read(self, buffer: Buffer, nbytes: int, offset: int = 0) -> Bytes:
        if nbytes <= mmap.PAGESIZE and not (small := _host(buffer)).file:
            return small.array[offset : offset + nbytes].copy()
        with _reading(buffer), process.needing_memory(f"copy {nbytes:,} bytes"):
            return _host(buffer).array[offset : offset + nbytes].copy()

    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None:
        with _reading(source):
            self.write(target, _host(source).array[:nbytes])

    def send(self, buffer: Buffer, nbytes: int, target: Device, into: Buffer) -> None:
        with _reading(buffer):
            target.write(into, _host(buffer).array[:nbytes])

    def source(self, kernel: Kernel) -> str:
        return Renderer(kernel, self.target).module()

    def compile(self, kernel: Kernel) -> int:
        with self._lock:
            if kernel.digest not in self._addresses:
                code = cached(self.target.key, kernel.digest, lambda: self.target.assemble(self.source(kernel)))
                (self._addresses[kernel.digest],) = self.target.load(code, kernel.symbol)
            return self._addresses[kernel.digest]

    def record(self, launches: Sequence[Launch]) -> Recording:
        return CpuRecording(self, launches)


class CpuRecording(Recording):
    """One table holds the steps, then each kernel's words. A run fills in what changes, and makes one native call."""

    def __init__(self, device: CpuDevice, launches: Sequence[Launch]) -> None:
        self._device, self._launches = device, launches  # the launches keep their buffers alive
        self._status = arrays.array("i", [0] * 4)
        words = [0] * (STEP_WORDS * len(launches))
        pointers: list[tuple[int, int, int]] = []  # a word, the position of its buffer, an offset
        numbers: list[tuple[int, int]] = []  # a word, the position of its value
        for step, launch in zip(range(0, len(words), STEP_WORDS), launches, strict=True):
            words[step + 1] = 8 * len(words)
            words.append(self._status.buffer_info()[0])
            for buffer, offset in launch.buffers[: launch.kernel.buffer_count]:
                if isinstance(buffer, int):
                    pointers.append((len(words), buffer, offset))
                words.append(0 if isinstance(buffer, int) else _host(buffer).address + offset)
            numbers += enumerate(launch.scalars, len(words))
            words += launch.scalars
        self._table = np.array(words, np.int64)
        self._address = self._table.ctypes.data
        self._steps = self._table[: STEP_WORDS * len(launches)].reshape(-1, STEP_WORDS)
        self._steps[:, 1] += self._address
        self._pointers = np.array(pointers, np.int64).reshape(-1, 3).T.copy()
        self._numbers = np.array(numbers, np.int64).reshape(-1, 2).T.copy()
        own = (_host(each) for launch in launches for each, _ in launch.buffers if not isinstance(each, int))
        self._files = {each.file for each in own if each.file}
        self._from_files: list[int] = []  # positions among a run's buffers
        self._places: list[object] | None = None
        self._values: NDArray[np.int64] | None = None
        # Runs with as many tasks do the same work: for a model, as many tokens at any depth.
        self._tuner = lru_cache(64)(lambda tasks: ThreadTuner(device.thread_counts))
        self._tuned_threads: int | None = None
        self._rows, self.ticks = np.arange(len(launches)), self._steps[:, 3]
        self._forms = self._first_forms = self._compile(launches)

    def _compile(self, launches: Sequence[Launch]) -> NDArray[np.int64]:
        """(2, launches, forms): the kernels' addresses, and the positions of their tasks."""
        most = max((len(launch.forms) for launch in launches), default=1)
        forms = [[(self._device.compile(k), at) for k, at in (each.forms * most)[:most]] for each in launches]
        return np.array(forms, np.int64).reshape(-1, most, 2).transpose(2, 0, 1).copy()

    def swap(self, launches: Sequence[Launch]) -> None:
        self._values = None
        self._forms = self._compile(launches)

    def run(self, buffers: Sequence[Buffer], values: NDArray[np.int64], threads: int | None = None) -> None:
        start = time.perf_counter()
        given: Sequence[HostBuffer] = buffers  # type: ignore[assignment]
        places: list[object] = [buffer.place for buffer in given]
        if places != self._places:
            word, position, offset = self._pointers
            self._places = None  # should Ctrl-C land here, the next run fills the table again
            self._table[word] = np.array([buffer.address for buffer in given], np.int64)[position] + offset
            self._from_files = [at for at, buffer in enumerate(given) if buffer.file]
            self._places = places
        if values is not self._values:
            self._values = None
            self._table[self._numbers[0]] = values[self._numbers[1]]
            tasks = values[self._forms[1]]
            working = self._rows, tasks.argmax(1)
            self._steps[:, 0], self._steps[:, 2] = self._forms[0][working], tasks[working]
            self._values = values
        self._status[0] = 0
        files = self._files
        if self._from_files:
            files = files.union(filter(None, (given[at].file for at in self._from_files)))
        for file in files:
            file.check()
        self.host_seconds = time.perf_counter() - start
        self._run_steps(values, threads or default_threads.get())
        for file in files:
            file.check()
        check_status(self._status)

    def repeater(self, varying: Mapping[int, int]) -> Callable[[Sequence[Buffer], Sequence[int]], bool] | None:
        # For a few words, Python's lists are faster than NumPy.
        table, pointers, status, steps = self._table.data, self._pointers.T.tolist(), self._status, len(self._launches)
        scalars = [(word, varying[position]) for word, position in self._numbers.T.tolist() if position in varying]

        def repeat(buffers: Any, numbers: Sequence[int]) -> bool:
            self._places = self._values = None
            for word, position, offset in pointers:
                if (buffer := buffers[position]).file:  # it must be checked before and after
                    return False
                table[word] = buffer.address + offset
            for word, position in scalars:
                table[word] = numbers[position]
            status[0] = 0
            pool(1).run_alone(self._address, steps)
            if status[0]:
                check_status(status)
            return True

        return None if self._files else repeat

    def _run_steps(self, values: NDArray[np.int64], threads: int | None) -> None:
        workers, self._steps[:, 3] = pool(threads or self._device.threads), 0
        if threads or len(self._device.thread_counts) == 1:
            workers.run(self._address, len(self._steps), profile=True)
        else:
            tuner = self._tuner(int(values[self._first_forms[1]].sum()))
            self._tuned_threads = tuner.threads
            tuner.record(workers.run(self._address, len(self._steps), profile=True, threads=tuner.threads))

    def profile(self, threads: int | None = None, repeats: int = 1) -> list[float]:
        """Repeats the last run, and returns the mean seconds of each launch."""
        self._steps[:, 3], workers = 0, pool(threads or self._device.threads)
        start = time.perf_counter()
        for _ in range(repeats):
            workers.run(self._address, len(self._steps), profile=True, threads=threads or self._tuned_threads)
        ticks = self._steps[:, 3]
        return [float(share) for share in ticks / ticks.sum() * (time.perf_counter() - start) / repeats]


def open_device(spec: DeviceSpec) -> Device:
    if str(spec) != spec.backend:
        raise DeviceError(f"there is no device {spec}; all of a machine's cores are the one device {spec.backend}")
    device = CpuDevice(host())
    device.keeps_plans = True
    return device
