"""The WebGPU backend: WGSL through wgpu. `metal` is this backend, and so is `vulkan` where a driver is too old."""

from ggjit.backends.webgpu.adapters import open_device  # noqa: F401
