"""Which of an adapter's features ggjit turns on, and what kernels may then assume."""

from typing import Any

from ggjit.lang import I32, Capabilities
from ggjit.lang.ir import Op

WANTED = {"subgroup", "subgroups", "shader-f16", "shader-f64", "shader-int64"}
# The least subgroup size, by PCI vendor: NVIDIA, AMD, Apple, Intel. The specification promises 4.
SUBGROUPS = {0x10DE: 32, 0x1002: 32, 0x106B: 32, 0x8086: 8}


def capabilities_of(device: Any) -> Capabilities:
    own = device.limits
    # Packing to f16 is left out: WGSL does not say how it rounds, or what it does with a value out of range.
    features = {Op.DOT, Op.FROM_HALF} | ({Op.EXCHANGE} if {"subgroup", "subgroups"} & device.features else set())
    return Capabilities(
        I32,
        workgroup=min(own["max-compute-invocations-per-workgroup"], own["max-compute-workgroup-size-x"]),
        shared_bytes=own["max-compute-workgroup-storage-size"],
        subgroup=SUBGROUPS.get(device.adapter.info["vendor_id"], 4),
        features=frozenset(features),
    )
