"""Devices by name. A backend is imported only when one of its devices is asked for."""

import importlib
import itertools
import threading
from collections.abc import Iterator

from ggjit.backends.device import Device, DeviceInfo
from ggjit.backends.request import Request
from ggjit.errors import DeviceError

# Each name's package, which is also its extra. Its `open_device(request)` raises DeviceError for an absent one.
BACKENDS = {"cpu": "cpu", "cuda": "cuda", "webgpu": "webgpu", "vulkan": "webgpu", "metal": "webgpu", "opencl": "opencl"}

_opened: dict[Request, Device] = {}
_opening = threading.RLock()


def get_device(name: str | Device | None = None) -> Device:
    if isinstance(name, Device):
        return name
    request = Request("cpu") if name is None else Request.parse(str(name))
    if request.backend not in BACKENDS:
        raise DeviceError(f"there is no device {name!r}; ggjit has {', '.join(BACKENDS)}, each with an optional :index")
    with _opening:
        if request not in _opened:
            package = BACKENDS[request.backend]
            try:
                backend = importlib.import_module(f"ggjit.backends.{package}")
            except (ImportError, OSError) as error:
                raise DeviceError(
                    f"the device {request.backend} needs ggjit's extra `{package}`: "
                    f'run `pip install ".[{package}]"` in its folder ({error})'
                ) from None
            _opened[request] = backend.open_device(request)
        return _opened[request]


def devices_of(backend: str) -> Iterator[Device]:
    for index in itertools.count():
        try:
            yield get_device(f"{backend}:{index}")
        except DeviceError:
            return


def devices() -> list[DeviceInfo]:
    """The devices of this machine, with their limits and features."""
    return [device.info() for backend in BACKENDS for device in devices_of(backend)]
