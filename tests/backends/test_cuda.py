"""The CUDA runtime over the shim, and what NVRTC makes of the tuned kernels."""

import gc

import numpy as np
import pytest
from support import devices, tiny

import ggjit as gg
from ggjit.backends import get_device, registry


@pytest.fixture
def shim():
    return devices.shim()


def test_a_token_replays_its_graphs_and_little_comes_back(shim, tmp_path):
    with gg.load(tiny.build(tmp_path, "tied"), "q4_0", "cuda") as model:
        model.generate([5], max_tokens=3, ignore_eos=True)
        names = ("kernel_launches", "captures", "graph_launches", "waits", "bytes_to_host", "bytes_to_device")
        before = [getattr(shim, name) for name in names]
        model.generate([6], max_tokens=10, ignore_eos=True)
        *counts, downloaded, uploaded = (getattr(shim, name) - old for name, old in zip(names, before, strict=True))
    assert counts == [0, 0, 10, 10]
    assert downloaded < 10 * 4 * tiny.VOCAB  # less than the logits
    assert uploaded < 10 * 200  # a token, its position and its pages


def test_graphs_serve_new_buffers_and_nearby_sizes(shim):
    double = gg.compile(lambda x: x + x, dynamic={0: {0: gg.dim("n", 100_000)}})
    captures = shim.captures
    for size in (17 * 256, 18 * 256 - 3, 20 * 256, 19 * 256 + 1, 0, 3):
        x = np.arange(size, dtype=np.float32)
        assert np.array_equal(double(gg.tensor(x, device="cuda")).numpy(), x + x)
    assert shim.captures - captures == 3  # the first run is direct; then 20 workgroups, none, and one


def test_memory_is_freed(shim):
    gc.collect()
    held = shim.bytes_held
    x = gg.tensor(np.ones(1000, np.float32), device="cuda")
    assert gg.sum(x + x).item() == 2000
    assert shim.bytes_held > held
    del x
    gc.collect()
    assert shim.bytes_held == held


@pytest.mark.parametrize("architecture", ["compute_80", "compute_90"])
def test_quantized_matmuls_use_wide_loads_packed_dots_and_shared_tiles(architecture, monkeypatch):
    device, kernels = get_device(devices.need("cuda/no-matrix")), []
    from ggjit.backends.cuda.compiler import compile_source

    build = device.compile
    monkeypatch.setattr(device, "compile", lambda kernel: kernels.append(kernel) or build(kernel))
    w, x = (gg.tensor(np.ones((64, 256)), dtype, device) for dtype in ("q4_0", "f32"))
    gg.mul_mat(w, gg.rms_norm(x, 1e-5)).numpy()
    ptx = {each.name: compile_source(each, device.source(each), architecture).decode() for each in kernels}
    for instruction in ("ld.global.nc.v4", "dp4a.s32.s32", "ld.shared.v4"):
        assert instruction in ptx["mul_mat"]
    assert "shfl.sync.bfly" in ptx["rms_norm_quantize"]
    assert ".local" not in ptx["mul_mat"]


def test_architectures():
    devices.need("cuda")
    from ggjit.backends.cuda.compiler import architecture_for

    assert architecture_for(90) == "sm_90"
    assert architecture_for(990).startswith("compute_")
    with pytest.raises(gg.DeviceError, match="use vulkan"):
        architecture_for(52)


def test_a_driver_older_than_nvrtc_is_refused(shim, monkeypatch):
    shim.version = 12080
    try:
        with pytest.raises(gg.DeviceError, match=r"driver is for CUDA 12\.8.*\[cuda12\].*release 580"):
            get_device("cuda/workgroup=2")
        monkeypatch.setattr(registry, "_opened", {})
        found, (error,) = registry.devices_of("cuda")
        assert (found, type(error)) == ([], registry.UnusableDeviceError)
    finally:
        shim.version = 13000
