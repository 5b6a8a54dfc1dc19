"""Chooses the GPUs for `device="auto"`. An integrated GPU, Apple's among them, is first timed against the CPU."""

import sys
import time
import warnings
from importlib.util import find_spec

import numpy as np

from ggjit import ops
from ggjit.backends import DeviceInfo, get_device
from ggjit.backends.registry import UnusableDeviceError, devices_of
from ggjit.errors import Error
from ggjit.system import machine, source_version
from ggjit.system.kernel_cache import cached

# Best first, for a GPU that has several. On a Mac, Vulkan would be a layer over Metal. It needs no extra, but no real
# card has run it, so it is chosen only for those who have asked for GPUs by installing wgpu.
BACKENDS = ("cuda", *["vulkan"] * (sys.platform != "darwin" and bool(find_spec("wgpu"))), "webgpu", "opencl")
RACE_SIZE, RACE_MATRICES = 4096, 12  # 113 MB of weights: more than a CPU's caches hold
# A generated token reads them this often: 1.8 GB in 192 matmuls, as in a 3B model. So a GPU's launches and its wait,
# which on Metal takes a millisecond, count for as much as they do in a model.
ROUNDS = 16
BATCH, PROMPT_PER_TOKEN = 64, 4  # the tokens of the timed prompt, and a request's prompt tokens for each generated one
MARGIN = 1.1  # by which an integrated GPU must win


def gpus() -> list[DeviceInfo]:
    """The GPUs of the first backend that has any, since the next would list the same ones. Never an emulator."""
    for backend in BACKENDS if machine.may_have_gpu() else ():
        found, errors = devices_of(backend)
        for error in errors:
            if isinstance(error, UnusableDeviceError):
                warnings.warn(f"a GPU cannot be used through {backend}: {error}", RuntimeWarning, stacklevel=2)
        if real := [info for info in found if info.kind != "software"]:
            return real
    return []


def best_gpus(raced: bool) -> list[str]:
    """The discrete GPUs, or else an integrated one: if `raced`, only if it beats the CPU."""
    found = gpus()
    if discrete := [info.name for info in found if info.kind == "discrete"]:
        return discrete[:1] if discrete[0].startswith("webgpu") else discrete  # it lists a card once for each driver
    return [info.name for info in found[:1] if not raced or beats_cpu(info.name)]


def beats_cpu(name: str) -> bool:
    """Whether a GPU computes a request's matmuls correctly and faster than the CPU. The answer is cached on disk."""

    def verdict() -> bytes:
        (ours, seconds), (theirs, cpu_seconds) = race(name), race("cpu")
        agree = np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)
        return b"yes" if agree and seconds * MARGIN < cpu_seconds else b"no"

    gpu, source = get_device(name), source_version.digest(source_version.PACKAGE)
    try:
        return cached(f"{gpu.info()} {gpu.driver_version} {get_device().info()} {source}", "race", verdict) == b"yes"
    except Error:  # not cached, since memory may be free next time
        return False


def race(device: str) -> tuple[np.ndarray, float]:
    """The results of Q4_0 matmuls, and the seconds that they take for one generated token and its share of a prompt."""
    random = np.random.default_rng(0)
    tile = ops.tensor(random.standard_normal((RACE_SIZE // 64, RACE_SIZE)), "q4_0").tobytes()
    weights = [ops.from_bytes(tile * 64, "q4_0", (RACE_SIZE, RACE_SIZE), device) for _ in range(RACE_MATRICES)]

    @ops.compile
    def step(*inputs: ops.Tensor) -> ops.Tensor:
        products = [ops.mul_mat(w, x) for x in inputs for w in weights]
        return sum(products[1:], products[0])

    def timed(rounds: int, tokens: int) -> tuple[np.ndarray, float]:
        inputs = [ops.tensor(random.standard_normal((tokens, RACE_SIZE)), "f32", device) for _ in range(rounds)]
        times = []
        for _ in range(4):  # the first run compiles, and a GPU raises its clock only under load
            start = time.perf_counter()
            result = step(*inputs).numpy()
            times.append(time.perf_counter() - start)
        return result, min(times)

    (token, generating), (prompt, reading) = timed(ROUNDS, 1), timed(1, BATCH)
    return np.concatenate([token, prompt]), generating + reading * ROUNDS * PROMPT_PER_TOKEN / BATCH
