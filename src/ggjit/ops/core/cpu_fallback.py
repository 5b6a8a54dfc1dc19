"""Where an op runs when its device lacks 64-bit arithmetic, and `gg.strict`, the setting that forbids the fallback."""

import warnings
import weakref
from collections.abc import Iterable
from typing import Self

from ggjit import dtypes
from ggjit.backends import Device, get_device
from ggjit.dtypes import DType
from ggjit.errors import UnsupportedError

_warned: weakref.WeakSet[Device] = weakref.WeakSet()


class strict:
    """Makes an op that its device cannot run an `UnsupportedError`, where it would move to the CPU with a warning.

    It holds for the whole process, from the call on. In a `with` statement it holds until the block ends.
    """

    enabled = False  # only the user sets it, and only `device_for` reads it

    def __init__(self, on: bool = True) -> None:
        self._before, strict.enabled = strict.enabled, bool(on)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        strict.enabled = self._before


def device_for(name: str, device: Device, types: Iterable[DType]) -> Device:
    """The device that runs an op which computes with these types, on tensors that are on `device`."""
    for dtype in types:
        if dtype in (dtypes.F64, dtypes.I64) and dtype.name not in device.caps.features:
            problem = f"{name}: {device} can move {dtype} but not compute with it or convert it"
            remedy = f'make the tensor with dtype="{dtype.name[0]}32"'
            if strict.enabled or not device.falls_back:
                raise UnsupportedError(f"{problem}; {remedy}, or use the CPU")
            if device not in _warned:
                warnings.warn(f"{problem}, so such ops run on the CPU; to avoid that, {remedy}", RuntimeWarning, 2)
                _warned.add(device)
            return get_device()
    return device
