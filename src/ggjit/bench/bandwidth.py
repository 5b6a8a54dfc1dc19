"""How fast a device can read its memory at all: the limit of generation, which reads every weight for each token."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from time import perf_counter

import numpy as np

from ggjit import lang
from ggjit.backends import Buffer, Device, Launch, get_device
from ggjit.errors import OutOfMemoryError
from ggjit.kernels.core.grid import is_gpu, workgroup_size
from ggjit.lang import U32, Value
from ggjit.lang.fold import evaluate
from ggjit.system import machine

LINE = 64  # bytes
RUN = 65 << 12  # bytes that a task reads of each stream; no power of two, so that streams fall into different banks
STREAMS = (1, 2, 4, 8)  # distant places that a task reads side by side. Which is best depends on the prefetchers.
AHEAD = (0, 512, 2048)  # bytes by which a CPU prefetches; 0 leaves it to the hardware
GRAIN = RUN * max(STREAMS)
LEAST, MOST, PER_CACHE = 1 << 30, 4 << 30, 16  # bytes to read, and how many times the processor's caches they are
SMALLEST = 64 << 20  # where memory is short, and on an emulator
TRIES, FINALISTS, FINAL_TRIES = 2, 3, 5
GPU_LAPS = 8  # in one submission, beside which the launch and the wait are short


def read_bandwidth(device: str | Device | None = None, threads: int | None = None, nbytes: int | None = None) -> float:
    """Bytes a second, by the fastest of several access patterns, over `nbytes` that no cache can hold."""
    return bandwidth_meter(device, threads, nbytes)()


def bandwidth_meter(
    device: str | Device | None = None, threads: int | None = None, nbytes: int | None = None
) -> Callable[[], float]:
    """A function that measures `read_bandwidth` again at each call. It keeps its memory and its best patterns."""
    device = get_device(device)
    buffers = _filled(device, threads, nbytes or _test_bytes(device))
    total, laps = sum(each.nbytes for each in buffers), GPU_LAPS if device.info().kind == "discrete" else 1
    sums = device.allocate(sums_bytes(device, buffers[0].nbytes))
    patterns = itertools.product(STREAMS, AHEAD if "prefetch" in device.caps.features else (0,))
    runs = [prepare(device, partial(read, *pattern), buffers * laps, sums, threads) for pattern in patterns]

    finalists = sorted(runs, key=partial(median_seconds, tries=TRIES))[:FINALISTS]
    return lambda: laps * total / min(median_seconds(run, FINAL_TRIES) for run in finalists)


def median_seconds(run: Callable[[], None], tries: int) -> float:
    """A median, as for the speeds that it is compared with: on a shared machine a lucky run is far above the rest."""
    seconds = []
    for _ in range(tries):
        began = perf_counter()
        run()
        seconds.append(perf_counter() - began)
    return median(seconds)


def read(streams: int, prefetch_bytes: int) -> None:
    """Adds up all words of argument 0. Each lane leaves its sum in argument 1, so that no load can be left out."""
    tasks, threads, width = _tasks(streams)
    task, data = lang.tasks(tasks, threads), lang.argument(0)
    step, vector = max(threads * width, LINE), U32.vector(width // 4)
    sums = [lang.Var(lang.const(0, vector)) for _ in range(streams)]
    with lang.loop(0, RUN, step) as offset:
        for stream, total in enumerate(sums):
            at = (tasks * stream + task) * RUN + offset + lang.thread() * width
            if prefetch_bytes:
                data.prefetch(at + prefetch_bytes)
            for part in range(0, step, threads * width):
                total.value += data.load(vector, at + part)
    total_of_all = sum((each.value for each in sums[1:]), sums[0].value)
    lang.argument(1, constant=False).store((task * threads + lang.thread()) * width, total_of_all)


def fill() -> None:
    """Writes distinct words. Untouched pages would all be one page of zeros, and equal ones might be merged."""
    tasks, threads, width = _tasks(1)
    task = lang.tasks(tasks, threads)
    with lang.loop(0, RUN, threads * width) as offset:
        at = task * RUN + offset + lang.thread() * width
        words = (at.cast(U32) + lang.const(range(width // 4), U32)) * 0x9E3779B1
        lang.argument(0, constant=False).store(at, words)


def _tasks(streams: int) -> tuple[Value, int, int]:
    """Returns the number of tasks, the threads of each, and the bytes that a thread loads at once."""
    tasks = lang.param(0, lang.capabilities().index) * (GRAIN // RUN // streams)
    return (tasks, workgroup_size(), 16) if is_gpu() else (tasks, 1, 4 * lang.capabilities().lanes)


def sums_bytes(device: Device, nbytes: int) -> int:
    return nbytes // RUN * max(16 * device.caps.workgroup, LINE)


def prepare(
    device: Device, body: Callable[[], None], buffers: Sequence[Buffer], sums: Buffer, threads: int | None
) -> Callable[[], None]:
    """A function that runs a kernel on each of some buffers, which have one size: a multiple of GRAIN."""
    kernel, grains = lang.build("bandwidth", device.caps, body), buffers[0].nbytes // GRAIN
    recording = device.record([Launch(kernel, ((each, 0), (sums, 0)), (0,), 1) for each in buffers])
    return partial(recording.run, [], np.array([grains, evaluate(kernel.tasks, [grains])], np.int64), threads)


def _test_bytes(device: Device) -> int:
    kind = device.info().kind
    if kind == "software":
        return SMALLEST
    nbytes = min(max(LEAST, PER_CACHE * machine.largest_cache()), MOST) if kind == "cpu" else LEAST
    while kind != "discrete" and nbytes > SMALLEST and not machine.has_room(2 * nbytes):
        nbytes //= 2
    return nbytes


def _filled(device: Device, threads: int | None, nbytes: int) -> list[Buffer]:
    """Allocates and fills about `nbytes`, in huge pages if possible, and in buffers that one binding can hold."""
    count = 1
    while device.bindings_for(nbytes // count + GRAIN) > 1 and nbytes // count > GRAIN:
        count *= 2
    try:
        buffers = [device.allocate((nbytes // count // GRAIN | 1) * GRAIN, lasting=True) for _ in range(count)]
    except OutOfMemoryError:
        if nbytes <= SMALLEST:
            raise
        return _filled(device, threads, nbytes // 2)
    prepare(device, fill, buffers, buffers[0], threads)()  # by the threads that will read them, for the sake of NUMA
    return buffers
