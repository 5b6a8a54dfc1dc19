"""Running cases on a device."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ggjit.backends import Device, get_device
from ggjit.conformance.case import Case, Near, mismatch
from ggjit.conformance.formats import is_float
from ggjit.conformance.guard import Guarded
from ggjit.errors import UnsupportedError


@dataclass(frozen=True)
class Outcome:
    case: Case
    failure: str | None = None
    declined: bool = False  # it needs 64-bit arithmetic, and a device that has none said so


def sweep(device: str | Device, cases: Iterable[Case]) -> list[Outcome]:
    guarded = _guarded(device)
    return [check(case, guarded) for case in cases]


def check(case: Case, device: str | Device) -> Outcome:
    """Whatever a case raises is its failure, so that one broken op does not hide the rest."""
    guarded = _guarded(device)
    lacking = bool(case.needs - guarded.caps.features)
    error = UnsupportedError if lacking else case.raises
    try:
        with np.errstate(all="ignore"):
            failure = _attempt(case, guarded, error is not None)
    except Exception as raised:
        if error and isinstance(raised, error):
            return Outcome(case, declined=lacking)
        return Outcome(case, f"{type(raised).__name__}: {raised}")
    return Outcome(case, f"did not raise {error.__name__}" if error else failure)


def _guarded(device: str | Device) -> Guarded:
    return device if isinstance(device, Guarded) else Guarded(get_device(device))


def _attempt(case: Case, device: Guarded, only_run: bool) -> str | None:
    rng, launches = np.random.default_rng(zlib.crc32(str(case).encode())), device.launches
    tensors, arrays = zip(*(each.make(rng, device, case.moves) for each in case.inputs), strict=True)
    result = case.run(*tensors, **case.options)
    if only_run:
        result.tobytes()
        return None
    if not case.moves:
        wide = [np.float64 if is_float(each.dtype) else np.int64 for each in case.inputs]
        arrays = tuple(array.astype(kind) for array, kind in zip(arrays, wide, strict=True))
    expected = case.reference(*arrays, **case.options)
    failure = mismatch(result, case.gives, expected if case.moves or isinstance(expected, Near) else Near(expected))
    if failure is None and result.size == 0 and device.launches != launches:
        return "launched a kernel for an empty result"
    return failure
