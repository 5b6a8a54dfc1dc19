"""Finding a wgpu adapter, and refusing those that would give wrong answers."""

import contextlib
import os
import sys
from functools import cache
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from ggjit.backends.device import Device
from ggjit.backends.device_spec import DeviceSpec
from ggjit.backends.gpu import BEST_FIRST, Kind, check_loops
from ggjit.backends.registry import UnusableDeviceError
from ggjit.backends.webgpu.budgets import budget_of
from ggjit.backends.webgpu.capabilities import WANTED
from ggjit.backends.webgpu.runtime import WebGpuDevice
from ggjit.errors import DeviceError

# wgpu's OpenGL fallback is left out: it lacks features that kernels need, and wgpu would choose it silently.
APIS = {"webgpu": ("Vulkan", "Metal", "D3D12"), "vulkan": ("Vulkan",), "metal": ("Metal",)}
KINDS: dict[str, Kind] = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "VirtualGPU": "integrated"}
REMEDIES = {
    "webgpu": "Install your GPU's Vulkan, Metal or Direct3D 12 driver (on Linux, Mesa's or the maker's Vulkan package)",
    "vulkan": "Install your GPU's Vulkan driver (on Linux, Mesa's or the maker's Vulkan package)",
    "metal": "Update macOS; a virtual machine may have no GPU",
}
IDENTITY = ("backend_type", "vendor_id", "device_id")


def _kind(adapter: Any) -> Kind:
    return KINDS.get(adapter.info["adapter_type"], "software")


@cache
def _adapters() -> list[Any]:
    if sys.platform == "darwin":  # or macOS ends a command buffer that keeps the display waiting
        os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")
    # Listing OpenGL adapters loads Mesa's LLVM for the whole process, and PoCL then aborts on the wrong one's symbols.
    with contextlib.suppress(RuntimeError):  # the program has started wgpu already
        set_instance_extras(backends=["Vulkan", "Metal", "DX12"])
    return sorted(wgpu.gpu.enumerate_adapters_sync(), key=lambda adapter: BEST_FIRST.index(_kind(adapter)))


def open_device(spec: DeviceSpec, card: tuple[tuple[int, int], int] | None = None) -> Device:
    """`card` replaces the index in `spec`: PCI ids, and an index among the adapters that have them."""
    found, (ids, index) = [], card or (None, spec.index)
    try:
        found = [adapter for adapter in _adapters() if adapter.info["backend_type"] in APIS[spec.backend]]
        found = [each for each in found if ids in (None, (each.info["vendor_id"], each.info["device_id"]))]
        if index < len(found):
            adapter = found[index]
            handle = adapter.request_device_sync(required_features=list(WANTED & adapter.features))
    except (RuntimeError, OSError, wgpu.GPUError) as error:
        failure = UnusableDeviceError if found else DeviceError
        raise failure(f"wgpu could not open {spec} ({error}). {REMEDIES[spec.backend]}") from None
    if index >= len(found):
        raise DeviceError(f"there is no device {spec}: wgpu lists {len(found)}. {REMEDIES[spec.backend]}")
    twins = sum(all(each.info[key] == adapter.info[key] for key in IDENTITY) for each in found[:index])
    device = WebGpuDevice(spec, handle, _kind(adapter))
    device.budget = budget_of(handle, twins)
    return check_loops(device)
