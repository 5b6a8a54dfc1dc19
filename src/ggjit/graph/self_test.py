"""Checks a GPU's tuned kernels against its portable ones and the CPU before they are used, and falls back if need be.

Special instructions are tested when the device gets its first kernel, and a tuned schedule when it is first needed.
Verdicts are cached with the compiled kernels, by device, driver and ggjit's source, so each test runs once.
"""

from __future__ import annotations

import enum
import warnings
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from types import MappingProxyType
from typing import Any

import numpy as np

from ggjit.backends import Device, get_device
from ggjit.backends.device import BuildError
from ggjit.errors import DeviceError
from ggjit.graph.nodes import Tuned
from ggjit.lang import Capabilities
from ggjit.lang.ir import Op
from ggjit.system import source_version
from ggjit.system.kernel_cache import cached

TOLERANCE = 1e-3  # of a column's largest result: far above f32's rounding, and far below any misplaced element
CPU_TOLERANCE = 5e-2  # likewise, with room for an activation that rounds to the next int8 there
WRONG = 255  # the verdict where not even the portable kernel is right


class Level(enum.IntEnum):
    """How much of a device a schedule uses."""

    PORTABLE = 0
    WORKGROUPS = 1
    MATRICES = 2


_verdicts: dict[tuple[str, str], int] = {}  # by device and subject. No lock: a test may safely run twice.
_under_test: ContextVar[Mapping[str, Level]] = ContextVar("under_test", default=MappingProxyType({}))


def verified_caps(device: Device, caps: Capabilities, tuned: Tuned | None, has_variants: bool) -> Capabilities:
    """`caps` without the features that failed their self-test on this device."""
    if not caps.shared_bytes:
        return caps
    device = get_device(device.name)  # and not a wrapper that counts or guards what runs
    caps = _with_working_instructions(device, caps)
    if tuned is None or not caps.shared_bytes:
        return caps
    level = level_of(device, tuned, Level.MATRICES if has_variants and Op.MATRIX in caps.features else Level.WORKGROUPS)
    return (caps.portable(), caps.without(Op.MATRIX), caps)[level]


def _with_working_instructions(device: Device, caps: Capabilities) -> Capabilities:
    from ggjit.kernels.core import probes

    def agrees(probe: probes.Probe, having: Capabilities, lacking: Capabilities) -> int:
        try:
            return np.array_equal(probes.run(probe, device, having), probes.run(probe, device, lacking))
        except BuildError:  # lowering.py falls back by itself when a kernel does not build
            return True

    def keeps_arithmetic() -> int:
        return not probes.run(probes.arithmetic, device, device.caps.portable()).any()

    if "fast_math" in caps.features:
        _verdict(device, "arithmetic", True, keeps_arithmetic, "may lose NaNs, infinities or precision to fast math")
    working = device.caps.portable().without(Op.FROM_HALF)
    for feature, (subject, probe) in probes.PROBES.items():
        if feature is Op.BARRIER:
            more = replace(working, shared_bytes=device.caps.shared_bytes)
        elif feature in caps.features and not (feature is Op.MATRIX and caps.tiles):  # their schedules test those
            subgroup = device.caps.subgroup if feature is Op.EXCHANGE else working.subgroup
            more = replace(working, features=working.features | {feature}, subgroup=subgroup)
        else:
            continue
        if _verdict(device, subject, True, partial(agrees, probe, more, working)):
            working = more
        else:
            caps = caps.portable() if feature is Op.BARRIER else caps.without(feature)
    return caps


def level_of(device: Device, tuned: Tuned, best: Level) -> int:
    """The highest level, up to `best`, at which a schedule gives the CPU's results and the portable kernel's."""
    if tuned.subject in _under_test.get():
        return min(_under_test.get()[tuned.subject], best)
    if best is Level.WORKGROUPS and device.info().kind == "software":  # these kernels are tested on the emulators
        return best

    def results(level: int) -> Any:
        token = _under_test.set({**_under_test.get(), tuned.subject: Level(level)})
        try:
            return tuned.problem(device)
        finally:
            _under_test.reset(token)

    def judge() -> int:
        on_cpu, portable = tuned.problem(get_device()), results(Level.PORTABLE)
        is_right = _agree(portable, on_cpu, CPU_TOLERANCE)
        expected, tolerance = (portable, TOLERANCE) if is_right else (on_cpu, CPU_TOLERANCE)
        levels = (level for level in range(best, 0, -1) if _agree(results(level), expected, tolerance))
        return next(levels, Level.PORTABLE if is_right else WRONG)

    level = _verdict(device, tuned.subject + " on matrix tiles" * (best is Level.MATRICES), best, judge)
    if level == WRONG:
        raise DeviceError(f"{device} gives wrong results for {tuned.subject}; update the driver, or use another device")
    return level


def _agree(found: Any, expected: Any, tolerance: float) -> bool:
    return bool(np.all(np.abs(found - expected) <= tolerance * np.abs(expected).max(0)))


def _verdict(device: Device, subject: str, best: int, judge: Callable[[], int], failure: str = "") -> int:
    key = device.name, subject
    if key not in _verdicts:
        target = f"{device.info()} {device.driver_version} {_source()}"
        _verdicts[key] = verdict = cached(target, f"self-test of {subject}", lambda: bytes([judge()]))[0]
        if verdict < best:
            failure = failure or f"is using slower kernels for {subject}, because the tuned ones gave wrong results"
            warnings.warn(f"{device} {failure}; updating the driver may help", RuntimeWarning, stacklevel=2)
    return _verdicts[key]


@cache
def _source() -> str:
    return source_version.digest(source_version.PACKAGE)
