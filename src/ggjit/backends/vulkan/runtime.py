"""Pipelines and recordings on a Vulkan device."""

from __future__ import annotations

import ctypes
import importlib
import marshal
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from ggjit.backends.device import Buffer, Bytes, Device, Launch, Recording
from ggjit.backends.device_spec import DeviceSpec
from ggjit.backends.gpu import (
    TIMED_SIZES,
    BatchingDevice,
    GpuRecording,
    Read,
    bucket,
    build_error,
    check_loops,
    grid_for,
    padded,
)
from ggjit.backends.registry import UnusableDeviceError
from ggjit.backends.vulkan.api import TYPES, VulkanError, info, packed
from ggjit.backends.vulkan.assembler import assemble
from ggjit.backends.vulkan.commands import PUSHED, TRANSFER_BYTES, Commands, Dispatches
from ggjit.backends.vulkan.physical import COMPUTE_STAGE, PhysicalDevice, physical_devices
from ggjit.backends.vulkan.render import Renderer, constant_tables, uses_subgroups
from ggjit.errors import DeviceError
from ggjit.lang import Kernel
from ggjit.system import kernel_cache

FULL_SUBGROUPS, LAVAPIPE = 0x2, 13  # a flag of a pipeline's stage, and a driver's id
REMEDY = "Install your GPU's current Vulkan driver (on Linux, Mesa's or the maker's Vulkan package)"


class VulkanDevice(BatchingDevice):
    DRIVER_ERRORS = (VulkanError,)
    arena_bytes = 0  # so that two launches depend on each other only if they share a buffer

    def __init__(self, spec: DeviceSpec, gpu: PhysicalDevice) -> None:
        self.gpu, self.grid, self.budget = gpu, spec.limit("grid", gpu.grid), gpu.budget
        limits = {"buffer_bytes": gpu.largest, "grid": self.grid}
        super().__init__(spec, gpu.capabilities(), f"{gpu.name} (Vulkan)", gpu.kind, limits)
        self.driver_version, family = gpu.driver_version, gpu.queue_family()
        queue = info("DeviceQueueCreateInfo", "IIIP", 0, family, 1, packed("f", 1.0))
        extensions = len(gpu.extensions), packed(f"{len(gpu.extensions)}P", *sorted(gpu.extensions))
        features = gpu.feature_chain(gpu.features)["Features2"]
        request = info("DeviceCreateInfo", "IIPIPIPP", 0, 1, queue, 0, 0, *extensions, 0, next=features)
        self.handle = gpu.vk.get("CreateDevice", gpu.handle, request, 0)
        self.commands = Commands(self.name, gpu, self.handle, family, self.counts)
        self._constants: dict[bytes, Any] = {}

    def is_out_of_memory(self, error: Exception) -> bool:
        return any(word in str(error) for word in ("MEMORY", "TOO_MANY_OBJECTS"))

    def drain(self) -> None:
        self.commands.drain()

    def after_fork(self) -> None:
        super().after_fork()
        self.commands.is_inherited = True

    def allocate(self, nbytes: int, lasting: bool = False) -> Buffer:
        if padded(nbytes) > self.gpu.largest:
            raise self.out_of_memory(f"{nbytes:,} bytes are needed, and its buffers hold {self.gpu.largest:,}")
        return self.allocated(nbytes, lambda: self.commands.allocator.allocate(nbytes, self._may_page))

    def write(self, buffer: Any, data: Bytes, offset: int = 0) -> None:
        self.flush()
        with self.driver():
            self.commands.write(buffer, data, offset)

    def write_arguments(self, buffer: Any, data: Bytes) -> None:
        self.commands.write(buffer, data, 0)

    def read(self, buffer: Buffer, nbytes: int, offset: int = 0) -> Bytes:
        return self.read_in_parts(buffer, nbytes, offset, TRANSFER_BYTES)

    def execute(self, runs: Sequence[VulkanRecording], reads: Sequence[Read]) -> tuple[list[Bytes], float]:
        return self.commands.run([run.submit() for run in runs], (), reads), self.commands.submitted_at

    def copy(self, target: Any, source: Any, nbytes: int) -> None:
        self.flush()
        with self.driver():
            self.commands.run((), [(source.block.handle, source.start, target.block.handle, target.start, nbytes)], ())

    def _full_subgroup(self, kernel: Kernel) -> int:
        """The size of the kernel's subgroups, if it uses them and they are sure to be full; or else 0."""
        is_full = self.gpu.is_subgroup_exact and kernel.workgroup % self.gpu.subgroup == 0
        return self.gpu.subgroup if is_full and uses_subgroups(kernel) else 0

    def source(self, kernel: Kernel) -> str:
        return Renderer(kernel, self._full_subgroup(kernel), self.gpu.keeps_nans, self.gpu.driver == LAVAPIPE).source()

    def build(self, kernel: Kernel) -> tuple[int, int]:
        """The pipeline, and the address of its constant tables."""
        target = f"vulkan {self.gpu.ids} {self.driver_version} {self.gpu.subgroup}"
        try:
            code = kernel_cache.cached(target, kernel.digest, lambda: assemble(self.source(kernel)))
            pipeline = self._pipeline(kernel, code, f"pipeline cache {target} {kernel.digest}")
        except (VulkanError, ValueError) as error:
            if self.is_out_of_memory(error) or "DEVICE_LOST" in str(error):
                raise
            raise build_error(kernel, error) from None
        if (tables := constant_tables(kernel)[0]) not in self._constants:
            self.write_arguments(buffer := self.allocate(len(tables)), np.frombuffer(tables, np.uint8))
            self._constants[tables] = buffer
        return pipeline, self._constants[tables].address

    def _pipeline(self, kernel: Kernel, code: bytes, key: str) -> int:
        """Each kernel has a pipeline cache of its own, which is one entry of the kernel cache."""
        vk, device, stored = self.gpu.vk, self.handle, kernel_cache.fetch(key) or b""
        with ExitStack() as stack:
            module = vk.get("CreateShaderModule", device, info("ShaderModuleCreateInfo", "INP", 0, len(code), code), 0)
            stack.callback(vk.call, "DestroyShaderModule", device, module, 0)
            cache = vk.get(
                "CreatePipelineCache", device, info("PipelineCacheCreateInfo", "INP", 0, len(stored), stored), 0
            )
            stack.callback(vk.call, "DestroyPipelineCache", device, cache, 0)
            is_sized = self.gpu.sets_subgroup and uses_subgroups(kernel)
            size = info("RequiredSubgroupSizeCreateInfo", "I", self.gpu.subgroup) if is_sized else 0
            flags = FULL_SUBGROUPS if self._full_subgroup(kernel) else 0
            stage = TYPES["PipelineShaderStageCreateInfo"], size, flags, COMPUTE_STAGE, module, b"main", 0
            request = info("ComputePipelineCreateInfo", "I4xIPIIQPPQQi", 0, *stage, self.commands.layout, 0, -1)
            pipeline = vk.get("CreateComputePipelines", device, cache, 1, request, 0)
            vk.check("GetPipelineCacheData", device, cache, nbytes := (ctypes.c_size_t * 1)(), 0)
            if nbytes[0] > len(stored):
                vk.check("GetPipelineCacheData", device, cache, nbytes, data := packed(f"{nbytes[0]}x"))
                kernel_cache.store(key, data.raw[: nbytes[0]])
        return pipeline

    def record(self, launches: Sequence[Launch]) -> Recording:
        return VulkanRecording(self, launches)


class VulkanRecording(GpuRecording):
    device: VulkanDevice

    def __init__(self, device: VulkanDevice, launches: Sequence[Launch]) -> None:
        super().__init__(device, launches)
        self._pipelines = []
        for launch, start in zip(self.launches, self.starts, strict=True):
            pipeline, tables = device.compile(launch.kernel)
            self._pipelines.append((pipeline, PUSHED.pack(self.table.address + 8 * start, self.status.address, tables)))
        self._uses = [(set[int](), set[int]())] * len(self.launches)  # the buffers that each touches, and writes
        self._seconds: dict[bytes, float] = {}
        self._dispatches: tuple[list[int], Dispatches] | None = None  # with the `tasks` that they were made for

    def bind(self, number: int, arguments: list[Any]) -> None:
        launch = self.launches[number]
        for position, (buffer, (_, offset)) in enumerate(zip(arguments, launch.buffers, strict=False)):
            self.words.view(np.uint64)[self.starts[number] + 1 + position] = buffer.address + offset
        memories = [(each, writes) for each, writes in launch.kernel.memories.items() if each.space == "argument"]
        written = {arguments[each.index].serial for each, writes in memories if writes}
        self._uses[number] = {arguments[each.index].serial for each, _ in memories}, written

    def submit(self) -> Dispatches:
        """A launch waits only if it shares a buffer, which either writes, with a launch since the last barrier."""
        if self._dispatches is None or self._dispatches[0] is not self.tasks:
            rows, touched, written = list[Any](), set[int](), set[int]()
            for pipeline, (touches, writes), tasks in zip(self._pipelines, self._uses, self.tasks, strict=True):
                if tasks:
                    if waits := not (rows and touches.isdisjoint(written) and writes.isdisjoint(touched)):
                        touched, written = set(), set()
                    touched |= touches
                    written |= writes
                    rows.append((waits, *pipeline, grid_for(bucket(tasks), self.device.grid)))
            if len(self._seconds) >= TIMED_SIZES:
                self._seconds.clear()
            assert self._values is not None
            key = marshal.dumps((self.table.serial, rows), 2)
            self._dispatches = self.tasks, Dispatches(tuple(rows), key, self._values.tobytes(), self._seconds)
        return self._dispatches[1]


def open_device(spec: DeviceSpec) -> Device:
    try:
        found = physical_devices()
    except (OSError, VulkanError) as error:
        raise DeviceError(f"there is no device {spec} ({error}). {REMEDY}") from None
    if spec.index >= len(found):
        raise DeviceError(f"there is no device {spec}: Vulkan lists {len(found)}. {REMEDY}")
    gpu = found[spec.index]
    unusable = DeviceError if gpu.kind == "software" else UnusableDeviceError  # `auto` warns of the second
    if gpu.lacks:
        try:
            adapters = importlib.import_module("ggjit.backends.webgpu.adapters")
        except (ImportError, OSError):
            raise unusable(
                f"the driver for {spec} ({gpu.name}) lacks {', '.join(gpu.lacks)}. {REMEDY}, or ggjit's extra "
                '`webgpu`, which needs less: run `pip install ".[webgpu]"` in its folder'
            ) from None
        twins = sum(each.ids == gpu.ids for each in found[: spec.index])
        return adapters.open_device(spec, (gpu.ids, twins))  # type: ignore[no-any-return]
    try:
        return check_loops(VulkanDevice(spec, gpu))
    except VulkanError as error:
        raise unusable(f"{spec} ({gpu.name}) could not be opened ({error}). {REMEDY}") from None
