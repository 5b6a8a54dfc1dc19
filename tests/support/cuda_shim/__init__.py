"""Makes the device `cuda` work without a GPU, for checking logic: never NVIDIA's driver or hardware, or speed.

Every kernel is compiled by NVRTC for sm_80 and sm_90, and by g++ for the stand-in driver to run.
"""

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from ggjit.system import kernel_cache

HERE = Path(__file__).parent
FURTHER_ARCHITECTURES = ["sm_90"]  # tests that are not exhaustive leave these out
# A GPU faults on a misaligned access, so the shim does too.
FLAGS = ["-O1", "-w", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-nostdlib", "-pipe"]
FLAGS += ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error", "-include", str(HERE / "kernel.h")]


class Unavailable(Exception):
    pass


def has_real_driver():
    try:
        return not hasattr(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"), "shim_folder")
    except OSError:
        return False


def _compile(target, *arguments, source=None):
    partial = target.with_suffix(f".{os.getpid()}")
    done = subprocess.run(["g++", *arguments, "-o", partial], input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    partial.replace(target)


def on_host(source):
    """Turns each line of inline PTX into a call of its emulation in matrices.h, by the instruction's own text.

    Each group of operands in that text is an argument, so their order is checked too.
    """

    def call(match):
        name, groups, constraints = match.groups()
        operands = re.split(r'(?:, | : )"=?[rf]"', constraints.removesuffix(' : "memory"'))[1:]
        outputs, *inputs = (
            ", ".join(operands[int(number)] for number in re.findall(r"%(\d+)", group))
            for group in re.findall(r"[{[](.*?)[]}]", groups)
        )
        return f"{name.replace('.', '_')}({outputs}, {', '.join(f'{{{each}}}' for each in inputs)});"

    return re.sub(r'asm volatile\("(\S+) (.*?);"(.*)\);', call, source)


class Counters:
    """The `shim_*` variables of driver.cpp."""

    def __init__(self, library):
        object.__setattr__(self, "library", library)

    def __getattr__(self, name):
        return ctypes.c_longlong.in_dll(self.library, f"shim_{name}").value

    def __setattr__(self, name, value):
        ctypes.c_longlong.in_dll(self.library, f"shim_{name}").value = value


@functools.cache
def install():
    """Must run before anything asks for the device. Returns the shim's counters."""
    if sys.platform != "linux" or not shutil.which("g++") or has_real_driver():
        raise Unavailable("the CUDA shim needs Linux, g++, and no real driver")
    try:
        from ggjit.backends.cuda import compiler, runtime
    except ImportError as error:
        raise Unavailable(f"the CUDA shim needs ggjit's extra `cuda` ({error})") from None

    version = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(HERE.glob("*.*")))).hexdigest()
    folder = kernel_cache.folder().parent / f"cuda-shim-{version[:12]}-{kernel_cache._renderers()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    driver = folder / "libcuda.so.1"
    if not driver.exists():
        _compile(driver, "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", HERE / "driver.cpp")
    library = ctypes.CDLL(str(driver), ctypes.RTLD_GLOBAL)
    (ctypes.c_char * 4096).in_dll(library, "shim_folder").value = os.fsencode(folder)
    build_for_sm_80, sources = runtime.CudaDevice.build, {}

    def build(device, kernel):
        sources[kernel.symbol] = source = functools.partial(device.source, kernel)
        for architecture in () if (folder / f"{kernel.symbol}.so").exists() else FURTHER_ARCHITECTURES:
            compiler.compile_source(kernel, source(), architecture)
        return build_for_sm_80(device, kernel)

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p)
    def build_for_host(name):
        if not (target := folder / f"{name.decode()}.so").exists():
            _compile(target, *FLAGS, "-x", "c++", "-", "-lm", "-lgcc", source=on_host(sources[name.decode()]()))

    library.build_for_host = build_for_host  # kept alive
    ctypes.c_void_p.in_dll(library, "shim_build").value = ctypes.cast(build_for_host, ctypes.c_void_p).value
    runtime.CudaDevice.build = build
    return Counters(library)
