"""Memory budgets and capabilities of WebGPU adapters, on simulated drivers."""

import collections
import ctypes
import os
import struct
from ctypes import CFUNCTYPE, c_char_p, c_int32, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np
import pytest
from support import devices

import ggjit as gg
from ggjit import conformance
from ggjit.backends import get_device
from ggjit.backends.device_spec import DeviceSpec

budgets = pytest.importorskip("ggjit.backends.webgpu.budgets")
capabilities = pytest.importorskip("ggjit.backends.webgpu.capabilities")
GIB, MIB = 1 << 30, 1 << 20


def handle(api, kind="DiscreteGPU", vendor=0x10DE, name=""):
    info = {"backend_type": api, "adapter_type": kind, "vendor_id": vendor, "device_id": 7, "device": name}
    return SimpleNamespace(adapter=SimpleNamespace(info=info))


@pytest.mark.parametrize(
    ("api", "vendor", "name", "size"),
    [
        ("Metal", 0, "Apple M2 Max", 32),
        ("Metal", 0, "AMD Radeon Pro 5500M", 32),
        ("Metal", 0, "Intel(R) UHD Graphics 630", 8),
        ("Metal", 0, "Apple Paravirtual device", 4),
        ("Vulkan", 0x10DE, "NVIDIA GeForce RTX 4090", 32),
        ("Vulkan", 0x13B5, "Mali-G78", 4),
    ],
)
def test_the_least_subgroup(api, vendor, name, size):
    assert capabilities.least_subgroup(handle(api, vendor=vendor, name=name).adapter.info) == size


def test_a_software_driver_reports_the_memory_of_the_host():
    device = get_device(devices.need("webgpu"))
    if device.info().kind != "software" or not hasattr(os, "sysconf"):
        pytest.skip("needs lavapipe")
    assert device.budget()[0] == pytest.approx(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), rel=0.01)


def test_metal(monkeypatch):
    names = [None, b"recommendedMaxWorkingSetSize", b"currentAllocatedSize"]
    objc = SimpleNamespace(
        sel_registerName=CFUNCTYPE(c_void_p, c_char_p)(names.index),
        objc_msgSend=CFUNCTYPE(c_uint64, c_void_p, c_void_p)(lambda to, name: (to == 5 << 40) * (0, 48, 5)[name] * GIB),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda path: objc)
    monkeypatch.setattr(budgets, "_metal_device", lambda device: 5 << 40)
    assert budgets.budget_of(handle("Metal"), 0)() == (48 * GIB, 5 * GIB)
    monkeypatch.setattr(budgets, "_metal_device", lambda device: 0)
    assert budgets.budget_of(handle("Metal"), 0) is None


def test_dxgi(monkeypatch):
    kept = []

    def com(methods):
        """The address of an object whose methods, by their places in dxgi1_4.h, each give the bytes of one result."""

        def wrap(count, method):
            def call(_, *args):
                result = method(*args[:-1])
                return -1 if result is None else ctypes.memmove(args[-1], result, len(result)) and 0

            kept.append(CFUNCTYPE(c_int32, *[c_void_p] * (count + 2))(call))
            return ctypes.cast(kept[-1], c_void_p)

        table = (c_void_p * 18)(*(wrap(*methods[n]) if n in methods else None for n in range(18)))
        kept.extend([table, c_void_p(ctypes.addressof(table))])
        return struct.pack("=Q", ctypes.addressof(kept[-1]))

    def adapter(vendor, budget):
        third = com({14: (2, lambda node, group: None if group else struct.pack("=4Q", budget, GIB, 0, 0))})
        return com({0: (1, lambda _: third), 8: (0, lambda: struct.pack("=256xII", vendor, 7))})

    adapters = [adapter(0x8086, GIB), adapter(0x10DE, 11 * GIB), None]
    factory = com({12: (1, lambda index: adapters[index or 0])})
    dxgi = SimpleNamespace(CreateDXGIFactory1=lambda _, result: ctypes.memmove(result, factory, 8) and 0)
    monkeypatch.setattr(ctypes, "CDLL", lambda path: dxgi)
    assert budgets.budget_of(handle("D3D12"), 0)() == (11 * GIB, GIB)


@pytest.mark.parametrize("name", ["webgpu", "vulkan", "opencl"])
def test_a_buffer_past_the_budget_is_refused_until_there_is_room(monkeypatch, name):
    device = get_device(devices.need(f"{name}/workgroup=32/no-dot"))  # one that holds no other test's tensors
    if name != "opencl":
        monkeypatch.setattr(device, "budget", lambda: (10 * MIB, None))
    else:
        monkeypatch.setitem(device.info().limits, "memory_bytes", 10 * MIB)
    first = device.upload(np.zeros(6 * MIB, np.uint8))
    assert 3.9 * MIB < device.free_bytes() <= 4 * MIB
    with pytest.raises(gg.OutOfMemoryError, match="6,291,456 bytes are needed, and 4,"):
        device.allocate(6 * MIB)
    first.cycle = first  # only the collector can free it
    del first
    assert device.allocate(6 * MIB).nbytes == 6 * MIB


def test_no_budget_lets_the_driver_page(monkeypatch):
    device = get_device(devices.need("webgpu/no-budget"))
    monkeypatch.setattr(device, "budget", lambda: (MIB, None))
    assert device.allocate(2 * MIB).nbytes == 2 * MIB < device.free_bytes()


@pytest.mark.parametrize(("name", "takes"), [("webgpu", True), ("webgpu/no-offload", False)])
def test_no_offload_switches_op_offload_off(name, takes):
    emulator = get_device(devices.need("webgpu"))
    assert type(emulator)(DeviceSpec.parse(name), emulator.handle, "discrete").takes_offload == takes


def test_other_programs_shrink_the_budget(monkeypatch):
    device = get_device(devices.need("webgpu"))
    monkeypatch.setattr(device, "budget", lambda: (100 * MIB, 95 * MIB))
    assert device.free_bytes() == 5 * MIB
    monkeypatch.setattr(device, "budget", lambda: (90 * MIB, 95 * MIB))
    assert device.free_bytes() == 0
    assert gg.tensor([1.0], device=device.name).numpy() == [1]


@pytest.mark.parametrize(
    ("offered", "native"),
    [({"shader-int64", "shader-f64"}, {"i64", "f64"}), ({"shader-int64"}, {"i64"}), ({"shader-f64"}, set())],
)
def test_64_bits_follow_the_adapter(offered, native):
    device = handle("Vulkan")
    device.features, device.limits = offered, collections.defaultdict(lambda: 256)
    assert capabilities.capabilities_of(device).features & {"i64", "f64"} == native


@pytest.mark.parametrize(("name", "hidden"), [("webgpu", False), ("webgpu", True), ("vulkan", False)])
def test_64_bit_cases_pass_with_and_without_the_features(name, hidden):
    device = get_device(devices.need(name + "/no-64" * hidden))
    if not hidden and not {"i64", "f64"} <= device.caps.features:
        pytest.skip("this adapter lacks shader-f64")
    outcomes = conformance.sweep(device, [case for case in conformance.select() if case.needs])
    assert not [(str(each.case), each.failure) for each in outcomes if each.failure]
    assert {each.declined for each in outcomes} == {hidden}
