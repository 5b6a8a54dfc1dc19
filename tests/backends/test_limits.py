"""Devices that allow less than these do: kernels adapt, and work that is too large is split."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import devices

import ggjit as gg
from ggjit.backends import get_device

TINY_SET = """
import sys
from ggjit import conformance
from ggjit.backends import get_device
outcomes = conformance.sweep("opencl", conformance.select(conformance.Level.TINY))
print(get_device("opencl").info().hardware, get_device("opencl").caps.workgroup, len(outcomes), sep="\\n")
sys.exit("\\n".join(f"{each.case}: {each.failure}" for each in outcomes if each.failure) or None)
"""


def test_a_grid_past_65535_workgroups(gpu):
    x = np.arange(70_001, dtype=np.int32)
    assert np.array_equal((gg.tensor(x, device=f"{gpu.split('/')[0]}/workgroup=1") + 1).numpy(), x + 1)


def test_a_grid_past_two_axes():
    x = np.arange(7 * 7 * 5 + 3, dtype=np.int32)
    assert np.array_equal((gg.tensor(x, device=devices.need("webgpu/workgroup=1/grid=7")) + 1).numpy(), x + 1)


def test_a_tensor_past_the_real_binding_limit():
    device = devices.need("webgpu/binding=134217728/bindings=8")  # the specification's defaults
    table = np.random.default_rng(0).integers(-(2**31), 2**31, (33_000, 1031), np.int32)
    ids = np.int32([0, 32_545, 32_546, 32_999])  # the second straddles two bindings
    on_device = gg.tensor(table, device=device)
    assert table.nbytes > 128 << 20
    assert np.array_equal(gg.get_rows(on_device, gg.tensor(ids, device=device)).numpy(), table[ids])
    assert np.array_equal((on_device + 1).numpy(), table + 1)


def test_tensors_in_many_segments():
    device, rng = devices.need("webgpu/binding=4096/bindings=8"), np.random.default_rng(0)
    halves = [rng.standard_normal(3 * 2048 - 1).astype(np.float16) for _ in range(4)]
    a, b, c, d = (gg.tensor(each, device=device) for each in halves)
    # Three segments each: the sum cannot be one kernel, nor can one addition bind all of its output.
    assert np.array_equal((a + b + c + d).numpy(), halves[0] + halves[1] + halves[2] + halves[3])
    assert np.array_equal(gg.repeat(a, (5, a.size)).numpy(), np.tile(halves[0], (5, 1)))
    assert np.array_equal(a[2047:4099].numpy(), halves[0][2047:4099])

    w, x = gg.tensor(rng.standard_normal((100, 256)), "q4_0"), gg.tensor(rng.standard_normal((6, 256)), "f32")
    np.testing.assert_allclose(gg.mul_mat(w.to(device), x.to(device)).numpy(), gg.mul_mat(w, x).numpy(), atol=1e-4)
    with pytest.raises(gg.UnsupportedError, match="fill all 8 bindings"):
        gg.get_rows(gg.tensor(np.zeros((9, 1000), np.float32), device=device), gg.tensor([0], device=device)).numpy()


def test_maps_of_more_segments_than_there_are_bindings():
    device, rng = devices.need("webgpu/binding=4096/bindings=8"), np.random.default_rng(0)
    x, y = rng.standard_normal((2, 23, 501), np.float32)
    a, b = gg.tensor(x, device=device), gg.tensor(y, device=device)
    assert np.array_equal(gg.reglu(a, b).numpy(), np.maximum(x, 0) * y)
    assert np.array_equal(gg.concat([a[::-1], b], 1).numpy(), np.concatenate([x[::-1], y], 1))
    np.testing.assert_allclose(gg.sum_rows(a * b[0]).numpy(), (x * y[0]).sum(1, keepdims=True), atol=1e-4)


def test_bytes_move_at_any_offset(gpu):
    device, expected = get_device(gpu), np.arange(41, dtype=np.uint8)
    buffer, other = device.upload(expected), device.upload(np.zeros(41, np.uint8))
    device.write(buffer, np.full(6, 200, np.uint8), 3)
    expected[3:9] = 200
    device.copy(other, buffer, 38)
    assert np.array_equal(device.read(buffer, 39, 1), expected[1:40])
    assert np.array_equal(device.read(other, 41), np.where(np.arange(41) < 38, expected, 0))


def test_a_kernel_that_allows_fewer_threads_than_its_device_is_built_again():
    shim, device = devices.shim(), "cuda/workgroup=512"  # a device of its own, which has compiled nothing yet
    shim.kernel_threads = 96
    try:
        x = gg.tensor(np.ones((3, 600), np.float32), device=device)
        np.testing.assert_allclose(gg.swiglu(x).numpy(), np.full((3, 300), 1 / (1 + np.exp(-1))), rtol=1e-6)
    finally:
        shim.kernel_threads = 1024
    built = [each for each in get_device(device)._compiled.values() if isinstance(each, Exception)]
    assert [error.limit for error in built] == [96]


def test_the_drivers_own_workgroup_limit_is_used():
    if "Portable Computing Language" not in get_device(devices.need("opencl")).info().hardware:
        pytest.skip("only PoCL's limit can be set")
    script = (
        "import ggjit as gg; from ggjit.backends import get_device; x = gg.tensor([[1.0] * 500], device='opencl');"
        "print(get_device('opencl').caps.workgroup, gg.sum_rows(gg.reglu(x)).item())"
    )
    environment = os.environ | {"POCL_MAX_WORK_GROUP_SIZE": "48"}
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment).stdout
        == "32 250.0\n"
    )


@pytest.mark.exhaustive
@pytest.mark.slow
def test_no_stray_access_or_race_under_oclgrind(tmp_path):
    if not shutil.which("oclgrind"):
        devices.absent("oclgrind is not installed")
    log = tmp_path / "oclgrind.log"
    command = ["oclgrind", "--data-races", "--uniform-writes", "--log", log, sys.executable, "-c", TINY_SET]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    hardware, _, cases = done.stdout.splitlines()
    assert "Oclgrind" in hardware
    assert int(cases) > 10
    assert log.read_text() == ""  # it exits with 0 whatever it finds
