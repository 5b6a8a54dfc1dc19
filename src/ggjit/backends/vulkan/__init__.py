"""The Vulkan backend: SPIR-V straight from the IR, on the system's Vulkan loader. It needs no extra."""

from ggjit.backends.vulkan.runtime import open_device  # noqa: F401
