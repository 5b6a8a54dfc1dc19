"""Base classes of the GPU runtimes: compiling each kernel once, translating driver errors, and the argument table."""

from __future__ import annotations

import atexit
import gc
import threading
import time
import weakref
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from ggjit import lang
from ggjit.backends.device import Buffer, BuildError, Bytes, Device, DeviceInfo, Launch, Recording, T, check_status
from ggjit.backends.device_spec import DeviceSpec
from ggjit.errors import DeviceError, Error, OutOfMemoryError
from ggjit.lang import Capabilities, Kernel
from ggjit.lang.memory import ALIGNMENT, STATUS_BYTES
from ggjit.system import machine, process

Kind = Literal["discrete", "integrated", "software"]
Holder = TypeVar("Holder")
Read = tuple[Any, int, int]  # a buffer, a count of bytes, and their offset
# Gives the budget and this process's use of it, in bytes. The use is None if the driver does not count it.
Budget = Callable[[], tuple[int, int | None]]
BEST_FIRST: tuple[Kind, ...] = ("discrete", "integrated", "software")  # the order of a backend's devices

HEADROOM = 256 << 20  # bytes for a driver's own needs: staging, and its compiler
BUDGETED_BYTES = 1 << 20  # a smaller buffer comes out of a block that the driver has taken already
COMPILING_BYTES = 128 << 20  # of the host's address space: drivers' compilers abort when it runs out
# Watchdogs allow a submission from about half a second (Intel on Linux) to two seconds (Windows) and more.
SUBMISSION_SECONDS = 0.1
UNTIMED_DISPATCHES = 8  # in a submission, until a run of that size has been timed: less than one layer of a model
TIMED_SIZES = 256  # that a recording remembers
LONG_LOOP = 70_000  # Mesa 22's software driver silently leaves a loop after 65,535 iterations

_USABLE: dict[type, bool] = {}  # by backend: False if its driver was loaded beside a conflicting LLVM
_devices: weakref.WeakSet[GpuDevice] = weakref.WeakSet()


def padded(nbytes: int) -> int:
    """Rounds a size up to at least 16 bytes and a multiple of 16: no driver makes empty buffers, and loads are wide."""
    return max(nbytes + -nbytes % ALIGNMENT, ALIGNMENT)


def bucket(tasks: int) -> int:
    """Rounds up to three significant bits, so that similar sizes share their recorded commands."""
    unit = 1 << max(tasks.bit_length() - 3, 0)
    return -(-tasks // unit) * unit


def grid_for(tasks: int, most: int) -> tuple[int, int, int]:
    """A grid with at least `tasks` workgroups, few spare, and at most `most` along its first two axes."""
    layers = -(-tasks // most**2)
    lines = -(-tasks // (layers * most))
    return -(-tasks // (layers * lines)), lines, layers


def dispatches_per_submission(count: int, seconds: float | None) -> int:
    """`seconds` is what all `count` of them took the last time."""
    return UNTIMED_DISPATCHES if seconds is None else max(1, int(count / max(1, seconds / SUBMISSION_SECONDS)))


def ended_early(device: str) -> DeviceError:
    return DeviceError(
        f"the system ended {device}'s work before it was done, as it does when a GPU is busy for too long; "
        "try again, use a shorter context or smaller tensors, or close other programs that use the GPU"
    )


def lost_transfer(device: str) -> DeviceError:
    return DeviceError(
        f"the driver dropped data on its way to or from {device}, so nothing there can be trusted; "
        "restart the program, update the driver, or use another device"
    )


def check_loops(device: GpuDevice) -> GpuDevice:
    """Refuses a software driver that cuts long loops short."""

    def count() -> None:
        lang.tasks(1)
        total = lang.Var(lang.index(0))
        with lang.loop(lang.param(0, lang.I32)) as i:
            total.value += i % 2
        lang.argument(0, constant=False).store(0, total.value)

    if device.info().kind == "software":
        result = device.allocate(4)
        launch = Launch(lang.build("count", device.caps, count), ((result, 0),), scalars=(0,), tasks=1)
        device.record([launch]).run([], np.array([LONG_LOOP, 1]))
        if device.read(result, 4).view(np.int32)[0] != LONG_LOOP // 2:
            raise DeviceError(
                f"the software driver for {device} ({device.driver_version}) cuts long loops short, which gives "
                "wrong results. Install a current Mesa, such as conda-forge's mesa-lavapipe"
            )
    return device


def build_error(kernel: Kernel, log: object) -> BuildError:
    return BuildError(
        f"the driver could not build the kernel {kernel.name}; update the driver, or use another device. "
        f"It said: {str(log).strip()[:1500]}"
    )


class GpuDevice(Device):
    DRIVER_ERRORS: ClassVar[tuple[type[Exception], ...]]
    budget: Budget | None = None  # for a driver that would page to system memory where it should refuse a buffer

    def __init__(self, spec: DeviceSpec, caps: Capabilities, hardware: str, kind: Kind, limits: dict[str, int]) -> None:
        self.name, self.caps = str(spec), spec.restrict(caps)
        own = {"workgroup": self.caps.workgroup, "subgroup": self.caps.subgroup, "shared_bytes": self.caps.shared_bytes}
        self._info = DeviceInfo(self.name, hardware, kind, own | limits, tuple(sorted(map(str, self.caps.features))))
        self.takes_offload = kind != "software" and "no-offload" not in spec.switches
        self._may_page, self._buffers = "no-budget" in spec.switches, weakref.WeakSet[Buffer]()
        self.counts = Counter[str]()  # of submissions, waits and launches, since it was opened
        self._compiled: dict[str, Any] = {}
        self._lock, self.is_inherited = process.rlock(), False
        self._handle_owners: weakref.WeakSet[object] = weakref.WeakSet([self])
        process.notify_after_fork(self)
        _devices.add(self)
        llvms = machine.unique_llvms() if kind == "software" else set()
        self._usable = _USABLE.setdefault(type(self), len(llvms) < 2)

    def info(self) -> DeviceInfo:
        return self._info

    @abstractmethod
    def build(self, kernel: Kernel) -> Any: ...

    @abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool: ...

    def drain(self) -> None:
        """Waits for submitted work, in backends whose driver threads could otherwise use freed memory."""

    def write_arguments(self, buffer: Buffer, data: Bytes) -> None:
        """`write`, for whole words at the start of a buffer that no queued run uses."""
        self.write(buffer, data)

    def start(self, run: GpuRecording, buffers: Sequence[Buffer], values: NDArray[np.int64]) -> None:
        """Runs a recording, and waits."""
        with self.driver():
            run.prepare(buffers, values)
            began = time.perf_counter()
            run.submit()
            run.host_seconds += time.perf_counter() - began
            self.counts.update(submissions=run.working, launches=run.working, waits=1)
            run.check(self.read(run.status, STATUS_BYTES))

    def leak_after_fork(self, holder: Holder) -> Holder:
        """Registers an owner of driver objects, which a forked child must never free."""
        self._handle_owners.add(holder)
        return holder

    def after_fork(self) -> None:
        """The driver's threads are gone and its locks may be held, so even freeing a buffer could hang."""
        self.is_inherited = True
        process.never_free(list(self._handle_owners))

    def compile(self, kernel: Kernel) -> Any:
        if not self._usable:
            raise DeviceError(
                f"the driver for {self} would crash, because another software driver has loaded another LLVM into this "
                "process (conda-forge's lavapipe and PoCL do this). Use each in a process of its own, or Debian's PoCL"
            )
        with self.driver():
            if kernel.digest not in self._compiled:
                if not machine.can_map(COMPILING_BYTES):
                    raise process.no_memory(f"compile a kernel for {self}")
                try:
                    self._compiled[kernel.digest] = self.build(kernel)
                except BuildError as error:  # cached too, or each layer of a model would try again
                    self._compiled[kernel.digest] = error
            if isinstance(compiled := self._compiled[kernel.digest], BuildError):
                raise compiled.with_traceback(None)
            return compiled

    @contextmanager
    def driver(self) -> Iterator[None]:
        """Wraps every call to the driver: takes the device's lock, and turns the driver's errors into ggjit's."""
        with self._lock:
            if self.is_inherited:
                raise process.forked_error(self)
            process.stop_if_exiting()
            try:
                yield
            except Error:
                raise
            except (KeyboardInterrupt, SystemExit):
                with suppress(Exception):
                    self.drain()
                raise
            except self.DRIVER_ERRORS as error:
                if self.is_out_of_memory(error):
                    raise self.out_of_memory(str(error).strip()) from None
                raise DeviceError(
                    f"{self} failed or was lost; restart the program, update the driver, or use another device. "
                    f"The driver said: {str(error).strip()}"
                ) from None
            except MemoryError:
                raise self.out_of_memory("the host is out of memory") from None

    def _room(self) -> int | None:
        """What is left of the budget."""
        if self.budget is None or self._may_page:
            return None
        with self.driver():
            most, used = self.budget()
            used = sum(each.nbytes for each in self._buffers) if used is None else used
        return max(most - used, 0) if most else None

    def free_bytes(self) -> int | None:
        """A driver that says only how much memory it has is taken to have all of it free."""
        with self.driver():
            self.drain()  # wgpu frees a buffer only when it is next polled
        host = None if self._info.kind == "discrete" else machine.free_memory()
        bounds = host, self._info.limits.get("memory_bytes"), self._room()
        return min((each for each in bounds if each is not None), default=None)

    def allocated(self, nbytes: int, make: Callable[[], Buffer]) -> Buffer:
        """`make()`, if there is room. Drivers crash when the host's memory runs out, and page when their own does."""
        if self._info.kind != "discrete" and not machine.has_room(nbytes + HEADROOM):
            raise self.out_of_memory(f"{nbytes:,} bytes are needed, and it shares the host's memory")
        if nbytes >= BUDGETED_BYTES and (room := self._room()) is not None and nbytes > room:
            gc.collect()  # a GPU's buffers put no pressure on Python's collector
            if nbytes > (free := self.free_bytes() or 0):
                paging = f"the device {self}/no-budget would page to system memory"
                raise self.out_of_memory(f"{nbytes:,} bytes are needed, and {free:,} are free; {paging}")
        with self.driver():
            self._buffers.add(buffer := make())
        return buffer

    def out_of_memory(self, detail: str) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{self} has too little memory ({detail}); use a smaller model, type or context, or another device"
        )


class _Queue(threading.local):
    """A thread's runs that are not yet submitted, each with the buffers that it keeps alive."""

    def __init__(self) -> None:
        self.runs: dict[GpuRecording, Sequence[Buffer]] = {}
        self.is_held = False


class BatchingDevice(GpuDevice):
    """A device that can submit several runs and the reads after them as one, and wait once."""

    def __init__(self, spec: DeviceSpec, caps: Capabilities, hardware: str, kind: Kind, limits: dict[str, int]) -> None:
        super().__init__(spec, caps, hardware, kind, limits)
        self._queue = _Queue()
        self._indices: weakref.WeakKeyDictionary[Buffer, list[int]] = weakref.WeakKeyDictionary()

    @abstractmethod
    def execute(self, runs: Sequence[Any], reads: Sequence[Read]) -> tuple[list[Bytes], float]:
        """Submits the recordings and waits. Returns what was read, and the time at which all had been submitted."""

    def together(self, work: Callable[[], T]) -> T:
        queue = self._queue
        try:
            queue.is_held = True
            result = work()
            self.flush()
            return result
        finally:
            queue.is_held, queue.runs = False, {}

    def start(self, run: GpuRecording, buffers: Sequence[Buffer], values: NDArray[np.int64]) -> None:
        queue = self._queue
        if run in queue.runs:  # it has only one table of arguments
            self.flush()
        with self.driver():
            run.prepare(buffers, values)
        if queue.is_held:
            queue.runs[run] = buffers
        else:
            self._finish([run])

    def flush(self, *reads: Read) -> list[Bytes]:
        """Finishes this thread's queued runs, and then reads. Whatever changes a buffer calls this first."""
        runs, self._queue.runs = self._queue.runs, {}
        return self._finish(list(runs), reads) if runs or reads else []

    def _finish(self, runs: list[GpuRecording], reads: Sequence[Read] = ()) -> list[Bytes]:
        began = time.perf_counter()
        with self.driver():
            found, submitted = self.execute(runs, [*[(run.status, STATUS_BYTES, 0) for run in runs], *reads])
            self.counts["launches"] += sum([run.working for run in runs])
        for run, status in zip(runs, found, strict=False):
            run.host_seconds += (submitted - began) * (run is runs[0])
            run.check(status)
        return found[len(runs) :]

    def read(self, buffer: Buffer, nbytes: int, offset: int = 0) -> Bytes:
        return self.flush((buffer, nbytes, offset))[0]

    def read_in_parts(self, buffer: Buffer, nbytes: int, offset: int, most: int) -> Bytes:
        """`read`, through staging memory that holds `most` bytes."""
        if 0 < nbytes <= most:
            return self.flush((buffer, nbytes, offset))[0]
        data = np.empty(nbytes, np.uint8)
        for at in range(0, nbytes, most):
            data[at : at + most] = self.flush((buffer, min(most, nbytes - at), offset + at))[0]
        return data

    def write_indices(self, buffer: Buffer, numbers: list[int]) -> None:
        if self._indices.get(buffer) != numbers:  # from one token to the next, most are the same
            self.flush()
            self._indices.pop(buffer, None)  # should Ctrl-C land here
            with self.driver():
                self.write_arguments(buffer, np.array(numbers, np.int32).view(np.uint8))
            self._indices[buffer] = numbers[:]


@atexit.register
def _leave_drivers() -> None:
    """A driver must be idle while its library is unloaded, and daemon threads go on running until then."""
    process.begin_exit()
    for device in list(_devices):
        with suppress(Exception), device.driver():
            device.drain()


class GpuRecording(Recording):
    """The arguments of all launches lie in one table on the device, which is rewritten only when they change."""

    WORD: ClassVar[type[np.integer[Any]]] = np.int64

    def __init__(self, device: GpuDevice, launches: Sequence[Launch], align: int = 1) -> None:
        self.device = device
        device.leak_after_fork(self)
        self.launches = launches = [
            replace(launch, kernel=kernel, tasks=tasks) for launch in launches for kernel, tasks in launch.forms
        ]
        self.starts: list[int] = []  # of each launch's words
        words: list[int] = []
        numbers: list[tuple[int, int]] = []  # a word, and the position of its value
        for launch in launches:
            self.starts.append(len(words))
            offsets = [offset for _, offset in launch.buffers[: launch.kernel.buffer_count]]
            numbers += [(len(words), launch.tasks), *enumerate(launch.scalars, len(words) + 1 + len(offsets))]
            words += [0, *offsets, *launch.scalars]
            words += [0] * (-len(words) % align)
        self.words = np.array(words, self.WORD)
        self._numbers = np.array(numbers, np.int64).reshape(-1, 2).T
        self.table: Any = device.allocate(self.words.nbytes)
        self.status: Any = device.allocate(STATUS_BYTES)
        self._is_clear = False  # whether the status is known to hold no error
        self.tasks: list[int] = []
        self.working = 0  # launches that have tasks
        self._values: NDArray[np.int64] | None = None
        self._bound: list[int] | None = None

    def arguments(self, launch: Launch, buffers: Sequence[Buffer]) -> list[Any]:
        return [
            buffers[each] if isinstance(each, int) else each for each, _ in launch.buffers[: launch.kernel.buffer_count]
        ]

    @abstractmethod
    def bind(self, number: int, arguments: list[Any]) -> None:
        """Gives a launch its buffers."""

    @abstractmethod
    def submit(self) -> Any:
        """Starts each launch that has tasks, in order, without waiting; or returns them for the device to submit."""

    def run(self, buffers: Sequence[Buffer], values: NDArray[np.int64], threads: int | None = None) -> None:
        self.device.start(self, buffers, values)

    def prepare(self, buffers: Sequence[Buffer], values: NDArray[np.int64]) -> None:
        """Brings the bindings, the table and the status up to date."""
        start, serials = time.perf_counter(), [buffer.serial for buffer in buffers]
        if serials != self._bound or values is not self._values:
            before, self._bound = self._bound, None  # should Ctrl-C land here, the next run starts afresh
            for number, launch in enumerate(self.launches if serials != before else ()):
                if before is None or any(isinstance(at, int) and before[at] != serials[at] for at, _ in launch.buffers):
                    self.bind(number, self.arguments(launch, buffers))
            self.words[self._numbers[0]] = values[self._numbers[1]]
            self.tasks = self.words[self.starts].tolist()
            self.working = len(self.tasks) - self.tasks.count(0)
            self.device.write_arguments(self.table, self.words.view(np.uint8))
            self._bound, self._values = serials, values
        if not self._is_clear:
            self.device.write_arguments(self.status, np.zeros(STATUS_BYTES, np.uint8))
        self._is_clear, self.host_seconds = False, time.perf_counter() - start

    def check(self, status: Bytes) -> None:
        check_status(status.view(np.int32))
        self._is_clear = True
