"""Compiles CUDA C with NVRTC, which needs no GPU and no driver."""

import contextlib
import ctypes
from importlib import metadata
from typing import Any

from cuda import bindings
from cuda.bindings import nvrtc

from ggjit.backends.gpu import build_error
from ggjit.backends.registry import EXTRAS, UnusableDeviceError
from ggjit.errors import DeviceError
from ggjit.lang import Kernel

OLDEST = 61  # the first compute capability with dp4a
USE_12 = 'run `pip install ".[cuda12]"` in ggjit\'s folder'

# The bindings take an NVRTC that is loaded already, or else the newest installed, which may be 13.
with contextlib.suppress(metadata.PackageNotFoundError, OSError):
    for file in (bindings.__version__.startswith("12.") and metadata.files("nvidia-cuda-nvrtc-cu12")) or ():
        if file.name in ("libnvrtc.so.12", "nvrtc64_120_0.dll"):
            ctypes.CDLL(str(file.locate()))


def _call(function: Any, *args: Any) -> Any:
    try:
        status, *results = function(*args)
    except RuntimeError as error:  # the library itself is missing
        raise UnusableDeviceError(
            f"NVRTC could not be loaded; run {EXTRAS['cuda']} in ggjit's folder ({error})"
        ) from None
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise DeviceError(f"NVRTC failed with {status.name}; reinstall ggjit's extra `cuda`")
    return results[0] if len(results) == 1 else results


def version() -> str:
    return ".".join(map(str, _call(nvrtc.nvrtcVersion)))


def check_driver(supported: int) -> None:
    """Takes cuDriverGetVersion's number. A driver loads machine code from any NVRTC up to its own major version."""
    major, minor = supported // 1000, supported % 1000 // 10
    if major < _call(nvrtc.nvrtcVersion)[0]:
        raise UnusableDeviceError(
            f"NVIDIA's driver is for CUDA {major}.{minor}, older than NVRTC {version()}: "
            f"{f'{USE_12}, or ' * (major == 12)}update the driver (release 580 has CUDA 13, and 525 has CUDA 12)"
        )


def architecture_for(capability: int) -> str:
    """Machine code where NVRTC knows the GPU; for a newer one, PTX for the driver to finish."""
    known = _call(nvrtc.nvrtcGetSupportedArchs)
    if capability < OLDEST:
        raise UnusableDeviceError(f"this GPU is sm_{capability}, and ggjit's CUDA starts at sm_{OLDEST}; use vulkan")
    if capability < min(known):
        raise UnusableDeviceError(
            f"this GPU is sm_{capability}, and NVRTC {version()} starts at sm_{min(known)}; {USE_12}"
        )
    return f"sm_{capability}" if capability in known else f"compute_{max(each for each in known if each < capability)}"


def compile_source(kernel: Kernel, source: str, architecture: str) -> bytes:
    return compile_with_report(kernel, source, architecture)[0]


def compile_with_report(kernel: Kernel, source: str, architecture: str) -> tuple[bytes, str]:
    """The code, and what the assembler says of its registers and spills."""
    program = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"kernel.cu", 0, [], [])

    def fetch(size: Any, content: Any) -> bytes:
        data = bytearray(_call(size, program))
        _call(content, program, data)
        return bytes(data)

    try:
        # Kernels use FMA explicitly. NVRTC's own cache would start the driver, and ggjit has a cache already.
        options = [f"--gpu-architecture={architecture}".encode(), b"--fmad=false", b"--no-cache", b"-w"]
        options.append(b"--ptxas-options=-v")
        status = nvrtc.nvrtcCompileProgram(program, len(options), options)[0]
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise build_error(kernel, log)
        if architecture.startswith("sm_"):
            return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
        return fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
