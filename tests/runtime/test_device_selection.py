import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import ggjit as gg
from ggjit.backends import DeviceInfo, get_device
from ggjit.backends.registry import UnusableDeviceError
from ggjit.runtime import device_selection
from ggjit.runtime.layer_split import Split
from ggjit.runtime.memory_estimate import MemoryEstimate
from ggjit.system import machine


def simulate(monkeypatch, **listed):
    monkeypatch.setattr(machine, "may_have_gpu", lambda: True)
    monkeypatch.setattr(device_selection, "devices_of", lambda backend: listed.get(backend, ([], [gg.DeviceError()])))


def gpu_info(name, kind):
    return DeviceInfo(name, "", kind, {}, ())


@pytest.mark.parametrize(
    ("kinds", "wins", "raced", "chosen"),
    [
        (["software"], True, True, []),
        (["software"], True, False, []),
        (["software", "integrated"], False, True, []),
        (["software", "integrated"], False, False, ["gpu:1"]),
        (["software", "integrated"], True, True, ["gpu:1"]),
        (["software", "integrated", "discrete", "discrete"], True, True, ["gpu:2", "gpu:3"]),
    ],
)
def test_auto(monkeypatch, kinds, wins, raced, chosen):
    found = [DeviceInfo(f"gpu:{index}", "", kind, {"memory_bytes": 1}, ()) for index, kind in enumerate(kinds)]
    simulate(monkeypatch, cuda=(found, []))
    monkeypatch.setattr(device_selection, "beats_cpu", lambda name: wins)
    assert device_selection.best_gpus(raced) == chosen


def test_a_gpu_that_several_drivers_list_is_used_once(monkeypatch):
    simulate(monkeypatch, webgpu=([gpu_info("webgpu", "discrete"), gpu_info("webgpu:1", "discrete")], []))
    assert device_selection.best_gpus(True) == ["webgpu"]
    simulate(
        monkeypatch, webgpu=([gpu_info("webgpu", "integrated")], []), opencl=([gpu_info("opencl", "discrete")], [])
    )
    assert device_selection.best_gpus(False) == ["webgpu"]
    simulate(monkeypatch, **{name: ([gpu_info(name, "discrete")], []) for name in ("webgpu", "vulkan")})
    assert device_selection.best_gpus(True) == ["webgpu" if sys.platform == "darwin" else "vulkan"]


def test_auto_says_why_it_passes_over_a_gpu(monkeypatch):
    simulate(monkeypatch, cuda=([], [UnusableDeviceError("an old driver")]))
    with pytest.warns(RuntimeWarning, match="cannot be used through cuda: an old driver"):
        assert device_selection.best_gpus(True) == []


@pytest.mark.parametrize(
    ("gpu_speeds", "cpu_speeds", "wins"),
    [((200e9, 4e12), (100e9, 1e12), True), ((60e9, 1.2e12), (60e9, 0.5e12), True), ((30e9, 1e11), (40e9, 4e11), False)],
)
def test_a_wait_of_a_millisecond_does_not_decide_the_race(monkeypatch, tmp_path, gpu_speeds, cpu_speeds, wins):
    """A simulated clock charges each device for bytes or arithmetic, and the GPU for its launches and its wait too."""
    clock, race, mul_mat = [0.0], device_selection.race, gg.mul_mat
    size = device_selection.RACE_SIZE**2

    def simulated(name):
        bandwidth, flops = gpu_speeds if name == "gpu" else cpu_speeds

        def product(w, x):
            clock[0] += max(size * 18 / 32 / bandwidth, 2 * size * x.shape[0] / flops) + 1e-5 * (name == "gpu")
            return mul_mat(w, x)

        def waiting(step):
            def run(*inputs):
                clock[0] += 1e-3 * (name == "gpu")
                return step(*inputs)

            return run

        ops = vars(gg.ops) | {"mul_mat": product, "compile": waiting}
        monkeypatch.setattr(device_selection, "ops", SimpleNamespace(**ops))
        return race("cpu")

    monkeypatch.setenv("GGJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(device_selection, "RACE_SIZE", 64)
    monkeypatch.setattr(device_selection, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(device_selection, "get_device", lambda name=None: get_device())
    monkeypatch.setattr(device_selection, "race", simulated)
    assert device_selection.beats_cpu("gpu") == wins


@pytest.mark.parametrize(("kind", "fits"), [("discrete", True), ("integrated", False)])
def test_unified_memory_is_one_pool(monkeypatch, kind, fits):
    class Gpu:
        maps_files, info, free_bytes = False, lambda _: gpu_info("gpu", kind), lambda _: 12 * 10**9

    monkeypatch.setattr(machine, "free_memory", lambda: 16 * 10**9)
    estimate, split = MemoryEstimate([10**10] * 2, [0, 0], [0, 0], 0, 0, 0, True), Split((get_device(), Gpu()))
    estimate.check(split, repack=False)  # the CPU's half stays in the file
    refusal = pytest.raises(gg.OutOfMemoryError, match=r"20\.0 GB on cpu and .*share their memory.*16\.0 GB are free")
    with nullcontext() if fits else refusal:
        estimate.check(split, repack=True)


def test_a_race_that_failed_is_run_again(monkeypatch, tmp_path):
    monkeypatch.setenv("GGJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(device_selection, "get_device", lambda name=None: get_device())
    monkeypatch.setattr(device_selection, "race", lambda name: lost())
    assert not device_selection.beats_cpu("gpu")
    monkeypatch.setattr(device_selection, "race", lambda name: (np.ones(3), 1.0 + (name == "cpu")))
    assert device_selection.beats_cpu("gpu")


def lost():
    raise gg.DeviceError("lost")


@pytest.mark.parametrize(
    ("outcome", "wins"),
    [
        (lambda: (np.ones(3), 0.5), True),
        (lambda: (np.ones(3), 0.95), False),
        (lambda: (np.zeros(3), 0.1), False),
    ],
)
def test_a_gpu_must_be_right_and_faster_and_is_raced_once(monkeypatch, tmp_path, outcome, wins):
    monkeypatch.setenv("GGJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(device_selection, "get_device", lambda name=None: get_device())
    monkeypatch.setattr(device_selection, "race", lambda name: (np.ones(3), 1.0) if name == "cpu" else outcome())
    assert device_selection.beats_cpu("gpu") == wins
    monkeypatch.delattr(device_selection, "race")
    assert device_selection.beats_cpu("gpu") == wins


def test_the_race_gives_one_answer_on_every_device(gpu, monkeypatch):
    monkeypatch.setattr(device_selection, "RACE_SIZE", 256)
    monkeypatch.setattr(device_selection, "RACE_MATRICES", 2)
    (ours, seconds), (theirs, _) = device_selection.race(gpu), device_selection.race("cpu")
    assert seconds > 0
    assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)
