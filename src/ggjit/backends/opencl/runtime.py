"""Buffers, programs and recordings on an OpenCL device."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from ggjit.backends.device import Buffer, Bytes, Device, Launch, Recording, WorkgroupError
from ggjit.backends.device_spec import DeviceSpec
from ggjit.backends.gpu import BEST_FIRST, GpuDevice, GpuRecording, Kind, build_error, padded
from ggjit.backends.opencl import caches
from ggjit.backends.opencl.render import Renderer
from ggjit.errors import DeviceError
from ggjit.lang import I32, Capabilities, Kernel
from ggjit.lang.ir import Op, walk
from ggjit.system.kernel_cache import cached

SUBGROUP = 8  # what kernels assume; each is checked once it is built, since the size can differ from kernel to kernel
SHUFFLES = {"cl_khr_subgroup_shuffle": "sub_group_shuffle_xor", "cl_intel_subgroups": "intel_sub_group_shuffle_xor"}
NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


@dataclass(eq=False)
class ClBuffer(Buffer):
    handle: Any


def _kind(device: Any) -> Kind:
    if device.type & cl.device_type.CPU or not device.type & cl.device_type.GPU:
        return "software"
    return "integrated" if device.host_unified_memory else "discrete"


class OpenClDevice(GpuDevice):
    DRIVER_ERRORS = (cl.Error,)

    def __init__(self, spec: DeviceSpec, device: Any) -> None:
        extensions, version = device.extensions.split(), device.version.split()[1]
        shuffle = next((name for extension, name in SHUFFLES.items() if extension in extensions), None)
        optional = {
            "f64": "cl_khr_fp64" in extensions,
            "i64": device.profile == "FULL_PROFILE" or "cles_khr_int64" in extensions,
            Op.DOT: "cl_khr_integer_dot_product" in extensions,
            Op.EXCHANGE: shuffle is not None and version >= "2.1",  # older ones cannot report a subgroup's size
        }
        features = frozenset({Op.FROM_HALF, Op.TO_HALF, *(name for name, present in optional.items() if present)})
        workgroup = min(device.max_work_group_size, device.max_work_item_sizes[0])
        caps = Capabilities(
            I32, workgroup=workgroup, shared_bytes=device.local_mem_size, subgroup=SUBGROUP, features=features
        )
        limits = {"memory_bytes": device.global_mem_size, "buffer_bytes": device.max_mem_alloc_size}
        super().__init__(spec, caps, f"{device.name.strip()} ({device.platform.name})", _kind(device), limits)
        self.driver_version = f"{device.platform.version} {device.driver_version}"
        self.budget = lambda: (self._info.limits["memory_bytes"], None)  # other programs' use goes uncounted
        self.arena_bytes, self._device = device.max_mem_alloc_size, device
        self._standard = "-cl-std=CL3.0" if version >= "3" else "-cl-std=CL2.0"
        # Asked for a binary, PoCL compiles a second kernel, for any size of workgroup, that is never run.
        self._has_own_cache = device.platform.name == "Portable Computing Language"
        exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else []
        fused = device.single_fp_config & cl.device_fp_config.FMA  # without the hardware, fma() is very slow
        self._defines = f"#define FMA {'fma' if fused else 'mad'}\n#define SHUFFLE_XOR {shuffle}\n"
        with self.driver():
            self.context = cl.Context([device])
            self.queue = cl.CommandQueue(self.context)

    def is_out_of_memory(self, error: Any) -> bool:
        return isinstance(error, cl.MemoryError) or getattr(error, "code", None) in NO_MEMORY

    def drain(self) -> None:
        self.queue.finish()

    def allocate(self, nbytes: int, lasting: bool = False) -> Buffer:
        if padded(nbytes) > self.arena_bytes:
            raise self.out_of_memory(f"{nbytes:,} bytes are needed, and its buffers hold {self.arena_bytes:,}")
        make = partial(cl.Buffer, self.context, cl.mem_flags.READ_WRITE, padded(nbytes))
        return self.allocated(nbytes, lambda: self.leak_after_fork(ClBuffer(nbytes, make())))

    def write(self, buffer: Any, data: Bytes, offset: int = 0) -> None:
        if data.size:
            with self.driver():
                cl.enqueue_copy(self.queue, buffer.handle, data, dst_offset=offset)

    def read(self, buffer: Any, nbytes: int, offset: int = 0) -> Bytes:
        data = np.empty(nbytes, np.uint8)
        if nbytes:
            with self.driver():
                cl.enqueue_copy(self.queue, data, buffer.handle, src_offset=offset)
        return data

    def copy(self, target: Any, source: Any, nbytes: int) -> None:
        if nbytes:
            with self.driver():
                cl.enqueue_copy(self.queue, target.handle, source.handle, byte_count=nbytes)

    def source(self, kernel: Kernel) -> str:
        return Renderer(kernel, self._defines).source()

    def build(self, kernel: Kernel) -> Any:
        used, device = {node.op for node in walk(kernel.body)}, self._device
        options = [*self._options, self._standard] if used & {Op.DOT, Op.EXCHANGE} else self._options
        built: list[Any] = []

        def from_source() -> Any:
            built.append(cl.Program(self.context, self.source(kernel)).build(options))
            return built[0]

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)
                target = f"{device.platform.version} {device.name} {device.driver_version} {options}"
                if self._has_own_cache:
                    program = from_source()
                else:
                    binary = cached(target, kernel.digest, lambda: bytes(from_source().binaries[0]))
                    try:
                        program = built[0] if built else cl.Program(self.context, [device], [binary]).build(options)
                    except cl.Error:  # the driver has changed, and kept its version
                        cached(target, kernel.digest, lambda: bytes(from_source().binaries[0]), rebuild=True)
                        program = built[0]
            compiled: Any = cl.Kernel(program, kernel.symbol)
            limit = compiled.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
            if limit < kernel.workgroup:
                raise WorkgroupError(kernel, limit)
            query = cl.kernel_sub_group_info.MAX_SUB_GROUP_SIZE_FOR_NDRANGE
            size = compiled.get_sub_group_info(device, query, (kernel.workgroup,)) if Op.EXCHANGE in used else 0
            if size % self.caps.subgroup:
                raise build_error(kernel, f"its subgroups are not a multiple of {self.caps.subgroup} threads")
        except cl.Error as error:
            raise build_error(kernel, error) from None
        return program

    def record(self, launches: Sequence[Launch]) -> Recording:
        with self.driver():
            return OpenClRecording(self, launches)


class OpenClRecording(GpuRecording):
    """Each launch has a kernel object of its own, so its arguments are set once."""

    def __init__(self, device: OpenClDevice, launches: Sequence[Launch]) -> None:
        super().__init__(device, launches)
        self._queue = device.queue
        self._kernels = [cl.Kernel(device.compile(launch.kernel), launch.kernel.symbol) for launch in self.launches]

    def bind(self, number: int, arguments: list[Any]) -> None:
        table, *others = (buffer.handle for buffer in (self.table, self.status, *arguments))
        for position, argument in enumerate((table, np.int32(self.starts[number]), *others)):
            self._kernels[number].set_arg(position, argument)

    def submit(self) -> None:
        for launch, kernel, tasks in zip(self.launches, self._kernels, self.tasks, strict=True):
            if tasks:
                threads = launch.kernel.workgroup
                cl.enqueue_nd_range_kernel(self._queue, kernel, (tasks * threads,), (threads,))


def open_device(spec: DeviceSpec) -> Device:
    caches.configure()
    found = []
    try:
        for platform in cl.get_platforms():
            found += [device for device in platform.get_devices() if device.available and device.endian_little]
    except cl.Error:  # the loader's way of saying that it has no driver
        pass
    found.sort(key=lambda device: BEST_FIRST.index(_kind(device)))
    if spec.index >= len(found):
        raise DeviceError(
            f"there is no device {spec}: OpenCL lists {len(found)}. "
            "Install your GPU maker's OpenCL driver, or PoCL to run on the CPU"
        )
    return OpenClDevice(spec, found[spec.index])
