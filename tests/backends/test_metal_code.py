"""naga, the shader compiler in wgpu, validates the WGSL and translates it to Metal. Apple's compiler is not run."""

import shutil
import subprocess

import numpy as np
import pytest
from support import devices

import ggjit as gg
from ggjit.backends import get_device
from ggjit.ops.paged_attention import Paging, cache_write, page_shape, paged_attention


def matmul(dtype, device):
    w = gg.tensor(np.ones((64, 256), np.float32), dtype).to(device)
    return lambda x: gg.mul_mat(w, gg.rms_norm(x, 1e-5)), [gg.tensor(np.ones((200, 256), np.float32), device=device)]


def attention(dtype, device):
    def attend(cache, q, k, *paging):
        return paged_attention(q, cache_write(cache, k, k, Paging(*paging)), Paging(*paging), 0.1)

    floats = [gg.tensor(np.ones((40, heads, 128)), "f32", device) for heads in (4, 1)]
    paging = [gg.tensor(each, "i32", device) for each in (np.arange(40), np.zeros(40), [[0, 1]])]
    return attend, [gg.tensor(np.zeros((2, *page_shape(1, 128))), dtype, device), *floats, *paging]


def arithmetic(dtype, device):
    return lambda x: x * x - 2**40, [gg.tensor([1, 2, 3], dtype, device)]


@pytest.mark.exhaustive
@pytest.mark.xdist_group("webgpu")
@pytest.mark.parametrize("name", ["webgpu", "webgpu/no-dot"])
@pytest.mark.parametrize(
    ("problem", "dtype"), [(matmul, "q4_k"), (matmul, "q6_k"), (matmul, "f16"), (attention, "f16"), (arithmetic, "i64")]
)
def test_kernels_translate_to_metal(name, problem, dtype, monkeypatch, tmp_path):
    if not shutil.which("naga"):
        pytest.skip("naga is not installed; `cargo install naga-cli --version 29.0.3` builds the one in wgpu 0.33")
    device, kernels = get_device(devices.need(name)), {}
    compile = device.compile
    monkeypatch.setattr(device, "compile", lambda kernel: compile(kernels.setdefault(kernel.symbol, kernel)))
    function, arguments = problem(dtype, name)
    gg.compile(function)(*arguments).numpy()
    assert kernels
    for symbol, kernel in kernels.items():
        wgsl, metal = tmp_path / f"{symbol}.wgsl", tmp_path / f"{symbol}.metal"
        wgsl.write_text(device.source(kernel))
        done = subprocess.run(["naga", "--metal-version", "2.4", wgsl, metal], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "kernel void" in metal.read_text()
