import os
import subprocess
import sys

import pytest
from support import devices

import ggjit as gg
from ggjit.backends.device_spec import DeviceSpec


def python(source, **environment):
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


ASK = """
import ggjit as gg
try:
    gg.tensor([1.0], device={!r})
except gg.DeviceError as error:
    print(error)
print((gg.tensor([1.0]) + 1).numpy())
"""


def test_importing_and_using_the_cpu_loads_no_extra():
    loaded = python("import sys, ggjit as gg; (gg.tensor([1.0]) + 1).numpy(); print(*sys.modules)").split()
    assert not {"wgpu", "pyopencl", "cuda", "torch", "gguf"} & set(loaded)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("webgpu", "wgpu", "webgpu"), ("opencl", "pyopencl", "opencl"), ("cuda", "cuda", "cuda")],
)
def test_a_missing_extra_is_named(name, module, extra):
    said = python(f"import sys; sys.modules[{module!r}] = None" + ASK.format(name))
    assert f'pip install ".[{extra}]"' in said
    assert said.endswith("[2.]\n")


@pytest.mark.skipif(sys.platform != "linux", reason="hides drivers the way that Linux's loaders allow")
@pytest.mark.parametrize("name", ["webgpu", "vulkan", "metal", "opencl", "cuda"])
def test_a_missing_driver_is_an_error_with_a_remedy(name, tmp_path):
    nowhere = str(tmp_path / "none.json")
    hidden = {"VK_ICD_FILENAMES": nowhere, "VK_DRIVER_FILES": nowhere, "OCL_ICD_VENDORS": str(tmp_path)}
    said = python(ASK.format(name), **hidden, CUDA_VISIBLE_DEVICES="")
    assert f"no device {name}" in said
    assert ("macOS" if name == "metal" else "Install") in said
    assert said.endswith("[2.]\n")


@pytest.mark.parametrize(
    "name", ["tpu", "", "cpu:1", "cpu:x", "cpu/no-dot", "webgpu/fast", "opencl/workgroup=0", "webgpu:99"]
)
def test_bad_names_are_errors(name):
    with pytest.raises(gg.DeviceError):
        gg.tensor([1.0], device=name)


def test_names_have_one_spelling():
    assert str(DeviceSpec.parse("WebGPU:0/workgroup=64/no-f16")) == "webgpu/no-f16/workgroup=64"


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has Metal instead")
def test_vulkan_needs_no_extra():
    devices.need("vulkan")
    assert python("import sys; sys.modules['wgpu'] = None" + ASK.format("vulkan")) == "[2.]\n"


def test_an_index_of_64_bits_is_checked_whole_without_64_bit_arithmetic(gpu):
    table = gg.tensor([[1.0], [2.0]], device=devices.need(f"{gpu}/no-64"))
    with pytest.raises(gg.RangeError):
        gg.get_rows(table, gg.tensor([1 << 32], "i64", table.device)).numpy()
