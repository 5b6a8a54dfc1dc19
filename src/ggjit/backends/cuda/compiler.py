"""Compiles CUDA C with NVRTC, which needs no GPU and no driver."""

from typing import Any

from cuda.bindings import nvrtc

from ggjit.backends.gpu import build_error
from ggjit.errors import DeviceError
from ggjit.lang import Kernel


def _call(function: Any, *args: Any) -> Any:
    try:
        status, *results = function(*args)
    except RuntimeError as error:  # the library itself is missing
        raise DeviceError(
            f'NVRTC could not be loaded; run `pip install ".[cuda]"` in ggjit\'s folder ({error})'
        ) from None
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise DeviceError(f"NVRTC failed with {status.name}; reinstall ggjit's extra `cuda`")
    return results[0] if len(results) == 1 else results


def version() -> str:
    return ".".join(map(str, _call(nvrtc.nvrtcVersion)))


def architecture_for(capability: int) -> str:
    """Machine code where NVRTC knows the GPU; for a newer one, PTX for the driver to finish."""
    known = _call(nvrtc.nvrtcGetSupportedArchs)
    if capability < min(known):
        raise DeviceError(f"this GPU is sm_{capability}, and NVRTC {version()} starts at sm_{min(known)}; use vulkan")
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
