"""Chooses the GPUs for `device="auto"`. An integrated GPU is first timed against the CPU."""

import time
from statistics import median

import numpy as np

from ggjit import ops
from ggjit.backends import DeviceInfo, get_device
from ggjit.backends.registry import devices_of
from ggjit.errors import Error
from ggjit.system import machine
from ggjit.system.kernel_cache import cached

BACKENDS = ("cuda", "webgpu", "opencl")  # best first, for a GPU that has several
RACE_SIZE, RACE_MATRICES = 4096, 12  # 113 MB of weights: more than a CPU's caches hold
MARGIN = 1.2  # by which an integrated GPU must win, since the race leaves out its cost for each launch


def gpus() -> list[DeviceInfo]:
    """Lists GPUs, stopping at the first backend with a discrete one, since the next would list the same cards."""
    found: list[DeviceInfo] = []
    for backend in BACKENDS if machine.may_have_gpu() else ():
        found += [device.info() for device in devices_of(backend)]
        if any(info.kind == "discrete" for info in found):
            break
    return found


def best_gpus(raced: bool) -> list[str]:
    """The discrete GPUs, or else an integrated one: if `raced`, only if it beats the CPU. Never an emulator."""
    found = gpus()
    if discrete := [info for info in found if info.kind == "discrete"]:
        # WebGPU may list a card once for each of the system's interfaces, and it cannot tell free memory.
        return [info.name for info in discrete if info is discrete[0] or "memory_bytes" in info.limits]
    integrated = [info.name for info in found if info.kind == "integrated"][:1]
    return [name for name in integrated if not raced or beats_cpu(name)]


def beats_cpu(name: str) -> bool:
    """Whether a GPU computes one token's matmuls correctly and faster than the CPU. The answer is cached on disk."""

    def verdict() -> bytes:
        try:
            (ours, seconds), (theirs, cpu_seconds) = race(name), race("cpu")
        except Error:
            return b"no"
        agree = np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)
        return b"yes" if agree and seconds * MARGIN < cpu_seconds else b"no"

    return cached(f"{get_device(name).info()} {get_device().info()}", "race", verdict) == b"yes"


def race(device: str) -> tuple[np.ndarray, float]:
    """The result of a run of Q4_0 matmuls for one token, and the seconds that it takes."""
    random = np.random.default_rng(0)
    tile = ops.tensor(random.standard_normal((RACE_SIZE // 64, RACE_SIZE)), "q4_0").tobytes()
    weights = [ops.from_bytes(tile * 64, "q4_0", (RACE_SIZE, RACE_SIZE), device) for _ in range(RACE_MATRICES)]
    step = ops.compile(lambda x: ops.concat([ops.mul_mat(w, x) for w in weights]))
    x, times = ops.tensor(random.standard_normal((1, RACE_SIZE)), "f32", device), []
    for _ in range(6):
        start = time.perf_counter()
        result = step(x).numpy()
        times.append(time.perf_counter() - start)
    return result, median(times[1:])  # the first run compiles
