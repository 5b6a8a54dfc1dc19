"""The OpenCL backend: OpenCL C 1.2 through pyopencl, with later features where a device has them."""

from ggjit.backends.opencl.runtime import open_device  # noqa: F401
