"""The WebGPU backend: WGSL through wgpu. `vulkan` and `metal` are this backend, pinned to one of wgpu's native APIs."""

from ggjit.backends.webgpu.adapters import open_device  # noqa: F401
