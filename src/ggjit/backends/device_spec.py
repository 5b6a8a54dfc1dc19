"""Parses a device name, `backend[:index][/restriction]...`. A restriction hides a GPU's feature or lowers a limit."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from ggjit.errors import DeviceError
from ggjit.lang import WARP, Capabilities
from ggjit.lang.ir import Op

SWITCHES: dict[str, set[str]] = {
    "no-subgroups": {Op.EXCHANGE},
    "no-f16": {Op.FROM_HALF, Op.TO_HALF},
    "no-64": {"f64", "i64"},
    "no-dot": {Op.DOT},
    "no-matrix": {Op.MATRIX},
    "portable": set(),
    "no-offload": set(),
    "no-budget": set(),
}
# Each with its least value: threads in a workgroup, bytes in a binding, bindings in a kernel, workgroups along an axis.
LIMITS = {"workgroup": 1, "binding": 4096, "bindings": 8, "grid": 1}


@dataclass(frozen=True)
class DeviceSpec:
    backend: str
    index: int = 0
    switches: tuple[str, ...] = ()
    limits: tuple[tuple[str, int], ...] = ()

    @staticmethod
    def parse(name: str) -> DeviceSpec:
        head, *options = name.strip().lower().split("/")
        backend, colon, index = head.partition(":")
        if colon and not re.fullmatch("[0-9]{1,4}", index):
            raise DeviceError(f"the index in the device name {name!r} is not a number")
        limits = {}
        for option in set(options) - SWITCHES.keys():
            key, _, value = option.partition("=")
            if key not in LIMITS or not re.fullmatch("[0-9]{1,12}", value) or int(value) < LIMITS[key]:
                known = [*SWITCHES, *(f"{key}=N (from {least})" for key, least in LIMITS.items())]
                raise DeviceError(f"{option!r} in the device name {name!r} is not one of: {', '.join(known)}")
            limits[key] = int(value)
        switches = tuple(sorted(SWITCHES.keys() & options))
        return DeviceSpec(backend, int(index or 0), switches, tuple(sorted(limits.items())))

    def limit(self, key: str, own: int) -> int:
        return min(own, dict(self.limits).get(key, own))

    def restrict(self, caps: Capabilities) -> Capabilities:
        features = caps.features.difference(*(SWITCHES[switch] for switch in self.switches))
        features |= caps.features & {"i64"} if caps.wide_index else set()  # its indices depend on them
        workgroup = power_of_two(self.limit("workgroup", caps.workgroup))
        caps = replace(caps, features=features, workgroup=workgroup, subgroup=min(caps.subgroup, workgroup))
        caps = caps.without(*([Op.MATRIX] if workgroup < WARP else []))
        return caps.portable() if "portable" in self.switches else caps

    def __str__(self) -> str:
        head = f"{self.backend}:{self.index}" if self.index else self.backend
        return "/".join([head, *self.switches, *(f"{key}={value}" for key, value in self.limits)])


def power_of_two(most: int) -> int:
    return 1 << most.bit_length() - 1
