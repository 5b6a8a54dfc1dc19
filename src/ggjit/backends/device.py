"""What every backend provides: buffers, a compiler, and a way to replay a list of launches."""

from __future__ import annotations

import itertools
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from ggjit.errors import DeviceError, RangeError
from ggjit.lang import Capabilities, Kernel
from ggjit.system import machine

Bytes = NDArray[np.uint8]
T = TypeVar("T")

SERIALS = itertools.count()


class BuildError(DeviceError):
    """A driver could not build a kernel. The caller may retry with a portable one."""


class WorkgroupError(BuildError):
    """A compiled kernel needs so many registers that it allows fewer threads than the device does."""

    def __init__(self, kernel: Kernel, limit: int) -> None:
        super().__init__(f"the kernel {kernel.name} has {kernel.workgroup} threads, but the device allows it {limit}")
        self.limit = limit


@dataclass(eq=False)
class Buffer:
    """Memory on a device, freed when the last reference to it goes."""

    nbytes: int
    serial: int = field(default_factory=SERIALS.__next__, init=False)  # unlike an id, never used again


@dataclass(frozen=True)
class Launch:
    """One run of a kernel. What changes between runs is named by its position in a list that `Recording.run` takes."""

    kernel: Kernel
    buffers: tuple[tuple[Buffer | int, int], ...]  # a buffer or its position, and the argument's byte offset
    scalars: tuple[int, ...]  # positions among the values
    tasks: int  # likewise
    touched: tuple[range, ...] = ()  # if given, the only bytes of each argument that it uses
    others: tuple[tuple[Kernel, int], ...] = ()  # kernels for other sizes, and their tasks. Only one has any.
    lengths: tuple[int, ...] = ()  # if the device wants them, the positions among the values of each argument's bytes

    @property
    def forms(self) -> tuple[tuple[Kernel, int], ...]:
        return (self.kernel, self.tasks), *self.others


@dataclass(frozen=True)
class DeviceInfo:
    name: str  # what `device=` takes
    hardware: str
    kind: Literal["cpu", "discrete", "integrated", "software"]
    limits: dict[str, int]
    features: tuple[str, ...]


class Recording(ABC):
    """A list of launches, prepared once and run many times, by one thread at a time."""

    host_seconds = 0.0  # of the last run: what Python spent before it began to wait for the device
    ticks: Sequence[int] | NDArray[np.int64] = ()  # of a clock, for each launch of the last run, where that is free

    @abstractmethod
    def run(self, buffers: Sequence[Buffer], values: NDArray[np.int64], threads: int | None = None) -> None:
        """Runs the launches in order, and waits. A float among the values is the bits of an f32.

        A launch of no tasks is passed over. `values` is never changed once it has been passed.
        """

    def repeater(self, varying: Mapping[int, int]) -> Callable[[Sequence[Buffer], Sequence[int]], bool] | None:
        """A function that repeats the last run on the calling thread with other buffers and numbers, or returns False.

        `varying` maps positions among the values to positions among those numbers. None where `run` is as cheap.
        """
        return None

    def swap(self, launches: Sequence[Launch]) -> None:  # noqa: B027
        """Takes the same launches with other kernels that give the same bits. It may keep to those that it has."""


class Device(ABC):
    name: str
    caps: Capabilities
    arena_bytes: int = 1 << 62  # the largest buffer that temporaries may share; with 0, live ones never share one
    bindings: int = 32  # buffers that one kernel can use
    driver_version: str = ""
    maps_files: bool = False  # `adopt` takes no memory
    keeps_plans: bool = False  # an idle recording holds no buffer of its last run, so lazy ops may cache programs
    wants_lengths: bool = False  # see `Launch.lengths`
    takes_offload: bool = False  # it multiplies a long prompt faster than the CPU, even if it must be sent the matrix
    falls_back: bool = True  # an op that it cannot run moves to the CPU, unless the user has called `gg.strict`

    @abstractmethod
    def info(self) -> DeviceInfo: ...

    @abstractmethod
    def allocate(self, nbytes: int, lasting: bool = False) -> Buffer:
        """Uninitialized memory. `lasting` marks long-lived data that is read often, such as a model's weights."""

    @abstractmethod
    def write(self, buffer: Buffer, data: Bytes, offset: int = 0) -> None: ...

    @abstractmethod
    def read(self, buffer: Buffer, nbytes: int, offset: int = 0) -> Bytes:
        """A copy that the caller owns."""

    @abstractmethod
    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None: ...

    @abstractmethod
    def compile(self, kernel: Kernel) -> Any:
        """Makes a kernel ready to launch. A second call for the same kernel costs nothing.

        Raises BuildError, or its subclass WorkgroupError.
        """

    @abstractmethod
    def record(self, launches: Sequence[Launch]) -> Recording: ...

    @abstractmethod
    def source(self, kernel: Kernel) -> str:
        """The code that this backend generates for a kernel."""

    def together(self, work: Callable[[], T]) -> T:
        """Calls `work`, whose runs may be put off until it reads or returns, so that they cost one submission.

        A run's error may be raised that late too. No other thread may use their programs or buffers meanwhile.
        """
        return work()

    def free_bytes(self) -> int | None:
        """About how many more bytes could be allocated, or None if that is unknown."""
        return None

    def bindings_for(self, nbytes: int) -> int:
        """How many of a kernel's bindings a buffer of this size takes."""
        return 1

    def allocate_unpooled(self, nbytes: int) -> Buffer:
        """`allocate`, for memory that must go back to the system when it is freed."""
        return self.allocate(nbytes)

    def reallocate(self, buffer: Buffer, nbytes: int) -> Buffer:
        """An unpooled buffer's successor, which begins with the same bytes. On an error the old one is still whole."""
        new = self.allocate_unpooled(nbytes)
        self.copy(new, buffer, min(nbytes, buffer.nbytes))
        return new

    def upload(self, data: Bytes) -> Buffer:
        buffer = self.allocate(data.size)
        self.write(buffer, data)
        return buffer

    def send(self, buffer: Buffer, nbytes: int, target: Device, into: Buffer) -> None:
        """Copies to another device through the host's memory, which is all that two drivers have in common."""
        target.write(into, self.read(buffer, nbytes))

    def adopt(self, mapping: mmap.mmap, offset: int, nbytes: int) -> Buffer:
        """A buffer with part of a mapped file's content. It must never be written."""
        buffer = self.upload(np.frombuffer(mapping, np.uint8, nbytes, offset))
        machine.release_pages(mapping, offset, nbytes)
        return buffer

    def watch(self, mapping: mmap.mmap) -> None:  # noqa: B027
        """On the CPU, catches the SIGBUS that reading this mapping would raise if its file were truncated."""

    # The CPU overrides these two to avoid NumPy: between forward passes caches are cold, and a call costs 20 to 50 µs.

    def write_indices(self, buffer: Buffer, numbers: list[int]) -> None:
        """Writes the numbers as i32 at the start of a buffer that nothing else writes."""
        self.write(buffer, np.array(numbers, np.int32).view(np.uint8))

    def floats(self, buffer: Buffer, first: int, count: int) -> memoryview:
        """A range of a buffer's f32s. It may be a view, valid only until the buffer is next written."""
        return self.read(buffer, 4 * count, 4 * first).view(np.float32).data

    def use_threads(self, count: int | None) -> None:  # noqa: B027
        """On the CPU, sets the threads of runs that name no number. None is the default."""

    def done_reading(self, buffer: Buffer) -> None:  # noqa: B027
        """Hints that a buffer will not be read again soon."""

    def done_compiling(self) -> None:  # noqa: B027
        """Hints that a program is about to run for long, with no more kernels to compile."""

    def __repr__(self) -> str:
        return self.name


def check_status(status: NDArray[np.int32] | Sequence[int]) -> None:
    """Raises for what `lang.report_bad_index` or `lang.report_overflow` recorded."""
    if status[0] == 2:
        raise RangeError("a number is too large for the type that it is quantized to, or is a NaN or an infinity")
    if status[0]:
        index = "an index of more than 31 bits" if abs(int(status[1])) == 2**31 - 1 else f"index {status[1]}"
        raise RangeError(f"{index} is out of range for {status[2]} rows")
