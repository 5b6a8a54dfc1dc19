"""The Vulkan runtime, on lavapipe and on simulated drivers that stand between it and ggjit."""

import copy
import ctypes
import os
import struct
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support import devices, kernels, tiny

import ggjit as gg
from ggjit import lang
from ggjit.backends import Launch, get_device, registry
from ggjit.backends.device_spec import DeviceSpec
from ggjit.backends.vulkan import commands, physical, runtime
from ggjit.backends.vulkan.assembler import assemble
from ggjit.lang import I32, U32

SLOW = [pytest.mark.exhaustive, pytest.mark.slow]
MIB = 1 << 20
pytestmark = pytest.mark.xdist_group("vulkan")


@pytest.fixture
def card():
    device = get_device(devices.need("vulkan"))
    if not isinstance(device, runtime.VulkanDevice):
        pytest.skip("this driver is used through wgpu")
    return device.gpu


@pytest.fixture
def driver(card, monkeypatch):
    """Counts calls. A function in `replaced` is given the real one, and its arguments."""
    call, counts = card.vk.call, Counter()
    counts.replaced = {}

    def counted(name, *args):
        counts[name] += 1
        return counts.replaced.get(name, lambda real, *args: real(*args))(lambda *args: call(name, *args), *args)

    monkeypatch.setattr(card.vk, "call", counted)
    monkeypatch.setattr("ggjit.backends.gpu.SUBMISSION_SECONDS", 1e9)  # however busy this machine is
    return counts


def opened(card, kind="discrete"):
    """A device of its own. A discrete one maps no tensor, so its writes are staged."""
    gpu = copy.copy(card)
    gpu.kind = kind
    return runtime.VulkanDevice(DeviceSpec("vulkan"), gpu)


def increments(device, pairs):
    """A recording whose launches each write one buffer's first word, plus 1, to another."""

    def body():
        lang.tasks(1)
        lang.argument(0, constant=False).store(0, lang.argument(1).load(U32, 0) + 1)

    kernel, ones = lang.build("increment", device.caps, body), np.array([1])
    recording = device.record([Launch(kernel, ((target, 0), (source, 0)), (), 0) for source, target in pairs])
    return lambda buffers: recording.run(buffers, ones)


def zeros(device, count):
    return [device.upload(np.zeros(4, np.uint8)) for _ in range(count)]


@pytest.mark.parametrize("kind", ["discrete", "integrated"])
def test_transfers_of_any_size_and_alignment(card, monkeypatch, kind):
    for module in (commands, runtime):
        monkeypatch.setattr(module, "TRANSFER_BYTES", 4096)
    device, random = opened(card, kind), np.random.default_rng(0)
    expected = random.integers(0, 256, 20_001, np.uint8)
    buffer, other = device.upload(expected), device.allocate(MIB + 1)
    assert (buffer.block.mapped is None) == (kind == "discrete")
    for start, count in ((1, 2), (2, 4097), (0, 0), (19_998, 3), (3, 5)):
        expected[start : start + count] = part = random.integers(0, 256, count, np.uint8)
        device.write(buffer, part, start)
    device.copy(other, buffer, expected.size)
    assert np.array_equal(device.read(other, expected.size - 3, 3), expected[3:])


def test_small_buffers_share_allocations_and_large_ones_are_returned(card, driver):
    device = opened(card)
    driver.clear()
    small = [device.upload(np.full(100, n % 256, np.uint8)) for n in range(2000)]
    assert driver["AllocateMemory"] == 2
    assert [device.read(small[n], 100).tolist() for n in (0, 1023, 1999)] == [[n] * 100 for n in (0, 255, 207)]
    device.allocate(2 * MIB)
    assert (driver["AllocateMemory"], driver["FreeMemory"]) == (3, 1)


@pytest.mark.parametrize(
    ("pairs", "waits"),
    [
        ([(0, 1), (0, 2), (0, 3)], [True, False, False]),
        ([(0, 1), (2, 3), (1, 2)], [True, False, True]),  # a read after a write
        ([(0, 1), (2, 3), (2, 0)], [True, False, True]),  # a write after a read
        ([(0, 1), (2, 1), (0, 3)], [True, True, False]),
    ],
)
def test_a_barrier_stands_only_between_launches_that_depend_on_each_other(card, driver, pairs, waits):
    device, order = get_device("vulkan"), []
    run, buffers = increments(device, pairs), zeros(device, 4)
    for name in ("CmdPipelineBarrier", "CmdDispatch"):
        driver.replaced[name] = lambda real, *args, name=name: order.append(name) or real(*args)
    run(buffers)
    assert [order[n - 1] != name and n > 0 for n, name in enumerate(order) if name == "CmdDispatch"] == waits


def test_work_that_is_known_to_be_quick_is_one_submission_of_the_same_commands(card, driver):
    device = opened(card)
    run, spent = increments(device, [(n % 2, 1 - n % 2) for n in range(20)]), []
    for _ in range(3):
        buffers = zeros(device, 2)
        driver.clear()
        assert device.together(lambda: (run(buffers), device.read(buffers[0], 1))[1]) == [20]  # noqa: B023
        spent.append([driver[name] for name in ("QueueSubmit", "WaitForFences", "CmdDispatch")])
    assert spent == [[3, 1, 20], [1, 1, 20], [1, 1, 0]]


def test_a_submission_that_the_driver_drops_is_an_error(card, driver):
    device = opened(card, "integrated")
    run, buffers = increments(device, [(n % 2, 1 - n % 2) for n in range(20)]), zeros(device, 2)
    driver.clear()
    driver.replaced["QueueSubmit"] = lambda real, *args: 0 if driver["QueueSubmit"] == 2 else real(*args)
    with pytest.raises(gg.DeviceError, match="ended vulkan's work before it was done"):
        run(buffers)
    run(buffers := zeros(device, 2))
    assert device.read(buffers[0], 1) == [20]


def test_a_device_that_drops_a_write_is_lost_for_good(card, driver):
    device = opened(card)
    (buffer,) = zeros(device, 1)
    driver.replaced["QueueSubmit"] = lambda real, queue, count, work, fence: real(queue, 0, 0, fence)
    for _ in range(2):
        with pytest.raises(gg.DeviceError, match="nothing there can be trusted; restart"):
            device.read(buffer, 4)
        driver.replaced.clear()


def test_a_full_device_and_a_lost_one(card, driver):
    device = opened(card)
    driver.replaced["AllocateMemory"] = lambda *_: -2
    with pytest.raises(gg.OutOfMemoryError, match=r"OUT_OF_DEVICE_MEMORY.*use a smaller model"):
        device.allocate(2 * MIB)
    driver.replaced = {"QueueSubmit": lambda *_: -4, "CreateComputePipelines": lambda *_: -4}
    for use in (lambda: device.read(zeros(device, 1)[0], 4), lambda: increments(device, [(0, 1)])):
        with pytest.raises(gg.DeviceError, match=r"lost; restart.*DEVICE_LOST"):
            use()


def test_the_pipeline_cache_is_kept_on_disk(card, driver, own_kernel_cache):
    given, made = [], []

    def create(real, device, request, *rest):
        size, address = struct.unpack_from("24xNP", request)
        given.append(ctypes.string_at(address, size))
        return real(device, request, *rest)

    def fetch(real, device, cache, size, data):
        status = real(device, cache, size, data)
        made.extend([data.raw[: size[0]]] if data else [])
        return status

    driver.replaced = {"CreatePipelineCache": create, "GetPipelineCacheData": fetch}
    for _ in range(2):
        increments(opened(card), [(0, 1)])
    assert given == [b"", made[0]]
    assert len(made[0]) >= 32  # the header


@pytest.mark.parametrize(
    ("kind", "heaps", "expected"),
    [
        ("discrete", [(32, 0, 30, 1), (8, 1, 7, 2), (1, 1, 1, 0)], (7, 2)),
        ("discrete", [(8, 1, 9, 2)], (8, 2)),
        ("discrete", [(8, 1, 0, 0), (32, 0, 0, 0)], (8, None)),
        ("integrated", [(1, 1, 1, 1), (16, 0, 15, 2)], (16, 3)),
    ],
)
def test_the_budget(card, driver, monkeypatch, kind, heaps, expected):
    """Each heap is its size, whether it is device-local, its budget and its use."""

    def describe(real, gpu, memory):
        extension = (ctypes.c_uint64 * 34).from_address(struct.unpack_from("=Q", memory, 8)[0])
        struct.pack_into("=I", memory, 16 + 4 + 32 * 8, len(heaps))
        for n, (size, local, *counts) in enumerate(heaps):
            extension[2 + n], extension[18 + n] = counts
            struct.pack_into("=QI", memory, 16 + 4 + 32 * 8 + 4 + 16 * n, size, local)

    driver.replaced["GetPhysicalDeviceMemoryProperties2"] = describe
    monkeypatch.setattr(card, "kind", kind)
    assert card.budget() == expected


def test_an_integrated_gpu_uses_its_own_heap_even_if_the_host_cannot_map_it(card, driver):
    """AMD's Windows driver has such a heap, and a small one that the host can map."""
    gpu, chosen = copy.copy(card), []
    types, heaps = [(0x1, 0), (0x6, 1), (0x7, 2), (0xE, 1)], dict(enumerate([(64 * MIB, 0, 0)] * 2 + [(2 * MIB, 0, 0)]))
    gpu.memory = lambda: (types, heaps)

    def needs(real, device, buffer, found):
        real(device, buffer, found)
        struct.pack_into("I", found, 16, 0b1111)

    def allocate(real, device, request, *rest):
        chosen.append(struct.unpack_from("I", request, 24)[0])
        struct.pack_into("I", request, 24, 0)  # lavapipe's only type
        return real(device, request, *rest)

    driver.replaced = {"GetBufferMemoryRequirements": needs, "AllocateMemory": allocate}
    device = opened(gpu, "integrated")
    buffers = [device.upload(np.full(size * MIB, size, np.uint8)) for size in (1, 3)]
    assert chosen == [1, 3, 2, 0]  # staging, readback, and the two buffers
    assert [device.read(each, 1, MIB - 1) for each in buffers] == [1, 3]


F16, F16_SUMS, I8, U8 = (0, 0, 1, 1), (0, 0, 0, 0), (3, 3, 5, 5), (7, 7, 9, 9)  # the types of A, B, C and the result


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ([(16, 16, 16, *F16), (16, 8, 8, *F16), (16, 16, 32, *I8), (8, 8, 32, *I8)], [(16, 16, 16), (16, 16, 32)]),
        ([(16, 8, 16, *F16), (16, 16, 32, *I8), (16, 8, 32, *I8)], [(16, 8, 16), (16, 8, 32)]),
        ([(16, 16, 16, *F16_SUMS), (16, 16, 16, *I8)], []),
        ([(8, 16, 16, *F16), (8, 16, 32, *U8), (64, 64, 16, *F16)], [(8, 16, 16)]),
    ],
)
def test_tiles_are_only_of_types_that_the_driver_lists(card, monkeypatch, listed, expected):
    """A kernel turns a tile of integer sums into one of f32s, which must exist in that shape."""
    monkeypatch.setattr(card, "subgroup", 32)
    monkeypatch.setattr(card.vk, "list", lambda *_: [(*each, 0, 3) for each in listed])
    assert [each[1:] for each in card._tiles()] == expected


def test_a_card_with_two_drivers_is_listed_once_with_the_one_that_has_tiles(card, monkeypatch):
    def like(kind, model, driver, tiles=()):
        gpu = copy.copy(card)
        gpu.kind, gpu.ids, gpu.driver, gpu.tiles = kind, (0x1002, model), driver, tiles
        return gpu

    tiles = (("f16", 16, 16, 16),)
    gpus = [like("integrated", 1, 2), like("integrated", 1, 3)]
    gpus += [
        like("discrete", 2, 2),
        like("discrete", 2, 2),
        like("discrete", 2, 3, tiles),
        like("discrete", 2, 3, tiles),
    ]
    monkeypatch.setattr(card.vk, "list", lambda *_: [(n,) for n in range(len(gpus))])
    monkeypatch.setattr(physical, "PhysicalDevice", lambda _, handle: gpus[handle])
    assert physical.physical_devices.__wrapped__() == [gpus[4], gpus[5], gpus[0]]


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize(("kind", "failure"), [(2, registry.UnusableDeviceError), (4, gg.DeviceError)])
def test_an_old_driver_is_used_through_wgpu_or_named(card, driver, monkeypatch, kind, failure):
    """`auto` warns of a discrete card (2) that it cannot use, but not of an emulator (4)."""

    def old(real, gpu, properties):
        real(gpu, properties)
        struct.pack_into("I", properties, 0, 1 << 22 | 2 << 12)
        struct.pack_into("I", properties, 16, kind)

    driver.replaced["GetPhysicalDeviceProperties"] = old
    monkeypatch.setattr(runtime, "physical_devices", physical.physical_devices.__wrapped__)
    monkeypatch.setattr(registry, "_opened", {})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "ggjit.backends.webgpu.adapters", None)
        (error,) = registry.devices_of("vulkan")[1]
    assert type(error) is failure
    assert "lacks Vulkan 1.3" in str(error)
    assert 'pip install ".[webgpu]"' in str(error)
    devices.need("webgpu")
    device = get_device("vulkan")
    assert (type(device).__name__, device.name) == ("WebGpuDevice", "vulkan")
    increments(device, [(0, 1)])(buffers := zeros(device, 2))
    assert device.read(buffers[1], 1) == [1]


@pytest.mark.parametrize("guard", ["branch", "loop"])
def test_a_load_that_no_thread_reaches_is_not_made(card, guard):
    """lavapipe would make these, and crash."""

    def body():
        lang.tasks(1, 8)
        far, total = lang.param(0, I32), lang.Var(lang.const(7, U32))
        with lang.when(far < 5) if guard == "branch" else lang.loop(far, 5):
            total.value = lang.argument(1).load(U32, far * 4)
        lang.argument(0, constant=False).store(0, total.value)

    assert kernels.run("vulkan", body, np.zeros(1, np.uint32), np.zeros(1, np.uint32), scalars=[5 * 10**8]) == [7]


@pytest.fixture
def khronos():
    """The folder that has an environment for Khronos's validation layer, and one for its SPIR-V tools."""
    if not (folder := os.environ.get("KHRONOS_TOOLS")):
        devices.absent("KHRONOS_TOOLS is not set; see .ci/drivers")
    return Path(folder)


@pytest.mark.parametrize("dtype", [pytest.param(each, marks=SLOW) for each in ("iq2_xs", "f16")])
def test_the_source_is_what_the_driver_gets(card, khronos, dtype):
    w = gg.from_bytes(
        bytes(gg.dtypes.dtype(dtype).size * 4096 // gg.dtypes.dtype(dtype).block), dtype, (16, 256), "vulkan"
    )
    program = gg.Program(gg.gelu(gg.mul_mat(w, gg.tensor(np.ones((200, 256)), "f32", "vulkan"))))
    _, *sources = program.source().split("OpCapability Shader")
    assert sources
    for source in sources:
        text = "OpCapability Shader" + source[: source.index("OpFunctionEnd")] + "OpFunctionEnd"
        command = [khronos / "spirv-tools/bin/spirv-as", "--target-env", "vulkan1.3", "-o", "-", "-"]
        theirs, ours = (
            subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout,
            assemble(text),
        )
        assert ours[:8] + ours[12:] == theirs[:8] + theirs[12:]  # all but the name of the tool


VALIDATED = """
import sys
import numpy as np
import ggjit as gg
from ggjit import lang
from ggjit.backends.vulkan import commands, memory, physical
from ggjit.graph import self_test
from support import kernels

self_test.level_of = lambda device, tuned, best: best
physical.physical_devices()[0].kind = "discrete"
memory.BUDGETED_BYTES = int(sys.argv[1])
w = gg.tensor([[1.0] * 256] * 40, "q4_k").to("vulkan")
gg.mul_mat(w, gg.rms_norm(gg.tensor([[1.0] * 256] * 200, device="vulkan"), 1e-5)).numpy()
for quant in sys.argv[3:]:
    with gg.load(sys.argv[2], quant, "vulkan", draft=None) as model:
        model.generate(list(range(40)), 3, temperature=0, ignore_eos=True)

def stray():
    lang.tasks(1)
    lang.argument(0, constant=False).store(0, lang.argument(1).load(lang.U32, 16))

print("with faults:", flush=True)
commands.Commands._barrier = lambda *_: None
kernels.run("vulkan", stray, np.zeros(1, np.uint32), np.zeros(1, np.uint32))
"""


def validated(khronos, setting, *arguments):
    """What the layer says of ggjit's work, and then of a stray load with no barriers."""
    settings = {
        "VK_LAYER_PATH": str(khronos / "vulkan-validation-layers/share/vulkan/explicit_layer.d"),
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        f"VK_KHRONOS_VALIDATION_{setting}": "true",
        "LD_LIBRARY_PATH": str(khronos / "vulkan-validation-layers/lib"),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-c", VALIDATED, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)
    assert done.returncode == 0, done.stderr
    return done.stdout.split("with faults:")


@pytest.mark.exhaustive
@pytest.mark.parametrize("models", [pytest.param((), marks=pytest.mark.slow), ("q4_k_m", "f16")])
def test_khronos_validation_finds_nothing(card, khronos, tmp_path, models):
    """It runs spirv-val on each shader. Of hazards it sees only those of copies, since kernels use addresses."""
    before, after = validated(khronos, "VALIDATE_SYNC", MIB, tiny.build(tmp_path, "wide"), *models)
    assert (before, "SYNC-HAZARD" in after) == ("", True)


@pytest.mark.exhaustive
def test_no_kernel_reaches_outside_its_buffers(card, khronos, tmp_path):
    """A card would fault there, and be lost. Each buffer has an allocation of its own, whose bounds the layer knows."""
    before, after = validated(khronos, "GPUAV_ENABLE", 0, tiny.build(tmp_path, "wide"), "q4_k_m", "f16")
    assert ("Validation Error" in before, "Out of bounds access" in after) == (False, True), before
