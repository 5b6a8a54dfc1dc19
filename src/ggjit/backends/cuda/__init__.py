"""The CUDA backend: CUDA C through NVRTC and the driver API, replayed as graphs."""

from ggjit.backends.cuda.runtime import open_device  # noqa: F401
