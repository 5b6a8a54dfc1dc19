"""The CPU backend: LLVM compiles kernels in this process, and a pool of threads runs them."""

from ggjit.backends.cpu.runtime import CpuDevice as CpuDevice
from ggjit.backends.cpu.runtime import open_device  # noqa: F401
