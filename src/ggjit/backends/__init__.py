"""The backends: a folder for each, with a renderer and a runtime. Nothing here knows an op or a format."""

# ruff: noqa: F401
# mypy: implicit-reexport
from ggjit.backends.device import Buffer, Bytes, Device, DeviceInfo, Launch, Recording
from ggjit.backends.registry import devices, get_device
