"""The CPU backend: LLVM compiles kernels in this process, and a pool of threads runs them."""

from ggjit.backends.cpu.runtime import CpuDevice, open_device

__all__ = ["CpuDevice", "open_device"]
