"""Devices by name. A backend is imported only when one of its devices is asked for."""

import contextlib
import importlib
import threading

from ggjit.backends.device import Device, DeviceInfo
from ggjit.errors import DeviceError

# Each module has `open_device(name, index)`, which raises DeviceError for a device that is absent.
BACKENDS = {"cpu": "ggjit.backends.cpu"}

_opened: dict[tuple[str, int], Device] = {}
_opening = threading.Lock()


def get_device(name: str | Device | None = None) -> Device:
    if isinstance(name, Device):
        return name
    backend, colon, number = str(name or "cpu").lower().partition(":")
    if backend not in BACKENDS or (colon and not number.isdecimal()):
        raise DeviceError(f"there is no device {name!r}; ggjit has {', '.join(BACKENDS)}, each with an optional :index")
    key = (backend, int(number or 0))
    with _opening:
        if key not in _opened:
            _opened[key] = importlib.import_module(BACKENDS[backend]).open_device(*key)
        return _opened[key]


def devices() -> list[DeviceInfo]:
    """The devices of this machine, with their limits and features."""
    found = []
    for backend in BACKENDS:
        with contextlib.suppress(DeviceError):
            for index in range(64):
                found.append(get_device(f"{backend}:{index}").info())
    return found
