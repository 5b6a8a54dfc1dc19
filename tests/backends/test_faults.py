"""What goes wrong on a GPU is an error with a remedy, and the process lives."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
from support import devices, numpy_llama, tiny

import ggjit as gg
from ggjit.backends import get_device
from ggjit.lang.ir import Op, walk
from ggjit.weights.convert import open_model


@pytest.fixture
def broken(gpu, monkeypatch):
    """Makes the real compiler reject the kernels that `rejects` picks, on a device that has compiled nothing."""

    def make(rejects):
        device = get_device(gpu)
        source = type(device).source
        monkeypatch.setattr(device, "_compiled", {})
        monkeypatch.setattr(device, "_pipelines", {}, raising=False)
        monkeypatch.setattr("ggjit.graph.lowering._warned", set())
        monkeypatch.setattr(
            device, "source", lambda kernel, *rest: "?" if rejects(kernel) else source(device, kernel, *rest)
        )
        return gpu

    return make


@pytest.fixture
def empty_cache(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("GGJIT_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.exhaustive
@pytest.mark.slow
def test_portable_kernels_take_over_with_one_warning(broken, empty_cache, tmp_path):
    device = broken(lambda kernel: any(node.op in (Op.BARRIER, Op.EXCHANGE, Op.DOT) for node in walk(kernel.body)))
    folder = tiny.build(tmp_path / "model", "tied")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with gg.load(folder, "q8_0", device) as model:
            logits = model.logits(tiny.IDS)
    assert [each.category for each in caught if "portable" in str(each.message)] == [RuntimeWarning]
    file = open_model(folder, "q8_0")
    expected = numpy_llama.logits(file.metadata, {name: x.numpy() for name, x in file.tensors.items()}, tiny.IDS)
    with gg.load(folder, "q8_0", "cpu") as model:  # the error of rounding activations to int8
        assert np.linalg.norm(logits - expected) < 1.25 * np.linalg.norm(model.logits(tiny.IDS) - expected)


def test_a_kernel_that_cannot_be_built_at_all(broken, empty_cache):
    x = gg.tensor([1.0], device=broken(lambda kernel: kernel.name == "sigmoid"))
    with pytest.raises(gg.DeviceError, match=r"could not build the kernel sigmoid; update the driver"):
        gg.sigmoid(x).numpy()
    assert (x + x).item() == 2


def test_too_large_a_tensor(device):
    x = gg.tensor([1.0], device=device)
    with pytest.raises(gg.OutOfMemoryError, match="memory"):
        gg.repeat(x, (1 << 20, 1 << 20)).numpy()
    assert (x + x).item() == 2


def test_cuda_running_out_of_memory_and_being_lost():
    shim = devices.shim()
    x = gg.tensor([1.0], device="cuda")
    before, shim.memory = shim.memory, shim.bytes_held + 4096
    try:
        with pytest.raises(gg.OutOfMemoryError, match="use a smaller model"):
            gg.repeat(x, (10_000,)).numpy()
        shim.error = 719
        with pytest.raises(gg.DeviceError, match=r"lost; restart.*LAUNCH_FAILED"):
            (x + x).numpy()
        with pytest.raises(gg.DeviceError, match="lost; restart"):  # while loading a kernel, which is not to blame
            (x / x - x).numpy()
    finally:
        shim.memory, shim.error = before, 0
    assert (x / x - x).item() == 0


def test_a_webgpu_device_that_is_lost_between_tokens(tmp_path):
    """The next token's commands are encoded by then, and wgpu aborts if they are submitted."""
    script = f"""
import ggjit as gg
from ggjit.backends import get_device
model = gg.load({str(tiny.build(tmp_path, "tied"))!r}, "q4_0", {devices.need("webgpu")!r}, draft_tokens=0)
model.generate([5], 5, ignore_eos=True)
get_device("webgpu").handle.destroy()
try:
    model.generate([6], 5, ignore_eos=True)
except gg.DeviceError as error:
    print("restart the program" in str(error))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "True\n")


def test_a_lost_webgpu_device():
    script = f"""
import ggjit as gg
from ggjit.backends import get_device
x = gg.tensor([1.0], device={devices.need("webgpu")!r})
double = gg.compile(lambda x: x + x)
double(x)
get_device("webgpu").handle.destroy()
for use in (x.numpy, lambda: double(x), (x * x).numpy):
    try:
        use()
    except gg.DeviceError as error:
        print("restart the program" in str(error))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "True\n" * 3)


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space as Linux does")
@pytest.mark.parametrize("name", ["webgpu", "vulkan", "opencl"])
def test_a_device_that_shares_the_hosts_memory_running_out(name):
    if get_device(devices.need(name)).info().kind == "discrete":
        pytest.skip("this device has memory of its own")
    script = f"""
import resource, ggjit as gg
x = gg.tensor([1.0], device={name!r})
(x + x).item()
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    gg.repeat(x, (400_000_000,)).numpy()
except gg.OutOfMemoryError:
    print((x + x).item())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "2.0\n")
