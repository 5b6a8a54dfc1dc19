"""A folder for each target, holding a renderer and a runtime. Nothing here knows an op or a format."""

from ggjit.backends.device import Buffer, Bytes, Device, DeviceInfo, Launch, Recording
from ggjit.backends.registry import devices, get_device

__all__ = ["Buffer", "Bytes", "Device", "DeviceInfo", "Launch", "Recording", "devices", "get_device"]
