"""Which device a model goes on when the user does not say."""

import time
from statistics import median

import numpy as np

from ggjit import ops
from ggjit.backends import Device, DeviceInfo, get_device, system
from ggjit.backends.cache import cached
from ggjit.backends.registry import devices_of
from ggjit.errors import Error

BACKENDS = ("cuda", "webgpu", "opencl")  # best first, for a GPU that has several
RACE_SIZE, RACE_MATRICES = 4096, 12  # 113 MB of weights: more than a CPU's caches hold
MARGIN = 1.2  # by which an integrated GPU must win, since the race leaves out its cost for each launch


def gpus() -> list[DeviceInfo]:
    """Real GPUs, up to the first discrete one."""
    found = []
    for backend in BACKENDS if system.may_have_gpu() else ():
        for device in devices_of(backend):
            found.append(device.info())
            if found[-1].kind == "discrete":
                return found
    return found


def best_gpu(*kinds: str) -> str | None:
    """The name of the first device of the first of `kinds` that this machine has."""
    found = gpus()
    return next((info.name for kind in kinds for info in found if info.kind == kind), None)


def model_device(name: str) -> Device:
    """With "auto": a discrete GPU; an integrated one only if it beats the CPU, as many do not; never an emulator."""
    if str(name).lower() != "auto":
        return get_device(name)
    gpu = best_gpu("discrete")
    if gpu is None and (gpu := best_gpu("integrated")) and not beats_cpu(gpu):
        gpu = None
    return get_device(gpu)


def beats_cpu(name: str) -> bool:
    """Whether a GPU gives the CPU's answer to a token's products, and sooner. The verdict is kept on disk."""

    def verdict() -> bytes:
        try:
            (ours, seconds), (theirs, cpu_seconds) = race(name), race("cpu")
        except Error:
            return b"no"
        agree = np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)
        return b"yes" if agree and seconds * MARGIN < cpu_seconds else b"no"

    return cached(f"{get_device(name).info()} {get_device().info()}", "race", verdict) == b"yes"


def race(device: str) -> tuple[np.ndarray, float]:
    """The result of a run of Q4_0 products for one token, and the seconds that it takes."""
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
