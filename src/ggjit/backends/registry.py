"""Devices by name. A backend is imported only when one of its devices is asked for."""

import importlib
import itertools
import os
import sys

from ggjit.backends.device import Device, DeviceInfo
from ggjit.backends.device_spec import DeviceSpec
from ggjit.errors import DeviceError, Error, OutOfMemoryError
from ggjit.system import machine, process

# Each name's package, and its extra if it has one. Its `open_device(spec)` raises DeviceError for an absent one.
BACKENDS = {"cpu": "cpu", "cuda": "cuda", "webgpu": "webgpu", "vulkan": "vulkan", "metal": "webgpu", "opencl": "opencl"}
# The address space that each backend's libraries need to start. They abort without it.
STARTING_BYTES = {"cpu": 168 << 20, "cuda": 256 << 20, "vulkan": 1 << 30, "webgpu": 1 << 30, "opencl": 512 << 20}
EXTRAS = {"cuda": '`pip install ".[cuda]"` (for a driver before release 580, `".[cuda12]"`)'}


class UnusableDeviceError(DeviceError):
    """A GPU is there, but its driver or a library keeps ggjit from using it."""


_opened: dict[DeviceSpec, Device] = {}
_opening = process.rlock()
_started: set[str] = set()  # packages whose drivers this process has loaded
_inherited: set[str] = set()  # those loaded before this process was forked, which cannot be used here


def get_device(name: str | Device | None = None) -> Device:
    if isinstance(name, Device):
        return name
    spec = DeviceSpec("cpu") if name is None else DeviceSpec.parse(str(name))
    if spec.backend not in BACKENDS:
        raise DeviceError(f"there is no device {name!r}; ggjit has {', '.join(BACKENDS)}, each with an optional :index")
    with _opening:
        if spec not in _opened:
            package = BACKENDS[spec.backend]
            if spec.backend == "metal" and sys.platform != "darwin":
                raise DeviceError(f"there is no device {spec}: Metal exists only on macOS; use webgpu or vulkan")
            if package == "cuda" and sys.platform == "darwin":
                raise DeviceError(f"there is no device {spec}: macOS has no CUDA; use metal")
            if package in _inherited:
                raise process.forked_error(spec)
            if package not in _started and not machine.can_map(STARTING_BYTES[package]):
                raise process.no_memory(f"load the compiler for {spec}")
            _started.add(package)
            try:
                backend = importlib.import_module(f"ggjit.backends.{package}")
            except (ImportError, OSError) as error:
                command = EXTRAS.get(package, f'`pip install ".[{package}]"`')
                raise DeviceError(
                    f"the device {spec.backend} needs ggjit's extra `{package}`: run {command} in its folder ({error})"
                ) from None
            _opened[spec] = backend.open_device(spec)
        return _opened[spec]


def is_open(name: str) -> bool:
    return DeviceSpec(name) in _opened


def _after_fork() -> None:
    _inherited.update(_started - {"cpu"})
    if _inherited & {"vulkan", "webgpu"}:  # they load the same drivers
        _inherited.update({"vulkan", "webgpu"})
    for spec in [each for each in _opened if BACKENDS[each.backend] in _inherited]:
        del _opened[spec]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def devices_of(backend: str) -> tuple[list[DeviceInfo], list[Error]]:
    """A backend's devices, and the error of each GPU that it cannot use or, if it lists none, the reason."""
    found, errors = list[DeviceInfo](), list[Error]()
    for index in itertools.count():
        try:
            found.append(get_device(f"{backend}:{index}").info())
        except UnusableDeviceError as error:
            errors.append(error)
        except (DeviceError, OutOfMemoryError) as error:
            errors += [] if index else [error]
            break
    return found, errors


def devices() -> list[DeviceInfo]:
    """The devices of this machine, with their limits and features."""
    return [info for backend in BACKENDS for info in devices_of(backend)[0]]
