"""The devices that tests run on."""

import functools
import os
from dataclasses import replace

import pytest

from ggjit.backends import get_device
from ggjit.errors import DeviceError
from support import cuda_shim

DEFAULT = ["cpu", "webgpu", "opencl", "cuda"]


def absent(reason):
    """Skips a test for want of a driver or a tool; where every one must be present, fails it."""
    (pytest.fail if os.environ.get("GGJIT_TEST_REQUIRE_ALL") else pytest.skip)(reason)


def shim():
    if cuda_shim.has_real_driver():
        pytest.skip("this machine has NVIDIA's driver, so the shim is not used")
    try:
        return cuda_shim.install()
    except cuda_shim.Unavailable as error:
        absent(str(error))


@functools.cache
def fast_math(declared=True):
    """OpenCL as Metal compiles: with all of clang's -ffast-math, and no fma to stand in the way of reordering."""
    device = get_device(need("opencl/no-f16/no-64" + "/no-dot" * (not declared)))
    device._options = ["-cl-fast-relaxed-math"]
    device._defines += "#undef FMA\n#define FMA(a, b, c) ((a) * (b) + (c))\n"
    device.driver_version += " with fast math"
    device.caps = replace(device.caps, features=device.caps.features | ({"fast_math"} if declared else set()))
    return device.name


def need(name):
    """The device's name, once it is open."""
    if name == "fast-math":
        return fast_math()
    if name.startswith("cuda") and not cuda_shim.has_real_driver():
        shim()
    try:
        return get_device(name).name
    except DeviceError as error:
        absent(str(error))
