"""Which of an adapter's features ggjit turns on, and what kernels may then assume."""

from typing import Any

from ggjit.lang import I32, Capabilities
from ggjit.lang.ir import Op

# Adapters also list "cooperative-matrix" and "pipeline-cache". wgpu-native refuses the first as experimental, and has
# no function that uses the second.
WANTED = {"subgroup", "subgroups", "shader-f16", "shader-f64", "shader-int64"}
# The least subgroup size, by PCI vendor: NVIDIA, AMD, Apple, Intel. The specification promises 4.
SUBGROUPS = {0x10DE: 32, 0x1002: 32, 0x106B: 32, 0x8086: 8}
MAKERS = {"Apple M": 0x106B, "AMD ": 0x1002, "Intel": 0x8086}  # not "Apple Paravirtual device", which may be any


def least_subgroup(info: Any) -> int:
    """wgpu gives every Metal adapter vendor 0, and wgpu-native leaves the subgroup sizes out, so names must do."""
    if info["backend_type"] == "Metal" and not info["vendor_id"]:
        return next((SUBGROUPS[vendor] for name, vendor in MAKERS.items() if info["device"].startswith(name)), 4)
    return SUBGROUPS.get(info["vendor_id"], 4)


def capabilities_of(device: Any) -> Capabilities:
    own = device.limits
    # Packing to f16 is left out: WGSL does not say how it rounds, or what it does with a value out of range.
    features: set[str] = {Op.DOT, Op.FROM_HALF}
    features |= {Op.EXCHANGE} if {"subgroup", "subgroups"} & device.features else set()
    features |= {"fast_math"}  # wgpu leaves Metal's on, and Vulkan and Direct3D allow the same
    if "shader-int64" in device.features:  # an f64 is loaded and stored as a u64
        features |= {"i64", "f64"} if "shader-f64" in device.features else {"i64"}
    return Capabilities(
        I32,
        workgroup=min(own["max-compute-invocations-per-workgroup"], own["max-compute-workgroup-size-x"]),
        shared_bytes=own["max-compute-workgroup-storage-size"],
        subgroup=least_subgroup(device.adapter.info),
        features=frozenset(features),
        wide_index=False,
    )
