"""Buffers, modules and graphs on an NVIDIA GPU."""

from __future__ import annotations

import ctypes
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from ggjit.backends.cuda import compiler
from ggjit.backends.cuda.render import Renderer
from ggjit.backends.device import Buffer, Bytes, Device, Launch, Recording, WorkgroupError
from ggjit.backends.device_spec import DeviceSpec
from ggjit.backends.gpu import BatchingDevice, GpuRecording, Read, bucket, build_error, padded
from ggjit.backends.registry import UnusableDeviceError
from ggjit.errors import DeviceError
from ggjit.lang import I32, Capabilities, Kernel
from ggjit.lang.ir import Op
from ggjit.system.kernel_cache import cached

FEATURES = frozenset({"f64", "i64", Op.DOT, Op.EXCHANGE, Op.FROM_HALF, Op.TO_HALF})
GRAPHS = 32  # CUDA graphs that a recording caches, by size: batches of up to 16 tokens already need 12
PINNED_BYTES = 1 << 20  # for small reads: a copy to any other memory is a wait of its own
REFUSED_CODE = ("IMAGE", "PTX", "NO_BINARY", "NOT_FOUND", "INVALID_SOURCE", "JIT")  # in the names of such errors
NO_GPU = ("NO_DEVICE", "STUB_LIBRARY")  # likewise
REMEDY = "Install NVIDIA's driver (release 525 or later) and restart the machine, or use another device"


class CudaError(Exception):
    pass


def call(function: Any, *args: Any) -> Any:
    status, *results = function(*args)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise CudaError(status.name)
    return results[0] if results else None


def _release(device: CudaDevice, function: Any, handle: Any) -> None:
    """Runs from the garbage collector, on any thread. A lost device has nothing left to free."""
    if not device.is_inherited:
        cu.cuCtxPushCurrent(device.context)
        function(handle)
        cu.cuCtxPopCurrent()


@dataclass(eq=False)
class CudaBuffer(Buffer):
    address: int


class CudaDevice(BatchingDevice):
    DRIVER_ERRORS = (CudaError,)

    def __init__(self, spec: DeviceSpec) -> None:
        device = call(cu.cuDeviceGet, spec.index)

        def attribute(name: str) -> int:
            key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(call(cu.cuDeviceGetAttribute, key, device))

        capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        self.architecture = compiler.architecture_for(capability)
        caps = Capabilities(
            I32,
            workgroup=attribute("MAX_THREADS_PER_BLOCK"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK"),
            subgroup=attribute("WARP_SIZE"),
            features=FEATURES | ({Op.MATRIX} if capability >= 80 else set()),
        )
        name = call(cu.cuDeviceGetName, 256, device).split(b"\0")[0].decode(errors="replace")
        processors = attribute("MULTIPROCESSOR_COUNT")  # an emulator has none
        kind: Any = "software" if not processors else "integrated" if attribute("INTEGRATED") else "discrete"
        limits = {"memory_bytes": int(call(cu.cuDeviceTotalMem, device)), "multiprocessors": processors}
        super().__init__(spec, caps, f"{name} (sm_{capability})", kind, limits)
        self.driver_version = f"{call(cu.cuDriverGetVersion)} nvrtc {compiler.version()}"
        self.context = call(cu.cuDevicePrimaryCtxRetain, device)
        with self.driver():
            self.stream = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self._pinned_at = int(call(cu.cuMemAllocHost, PINNED_BYTES))
        self._pinned = np.ctypeslib.as_array((ctypes.c_uint8 * PINNED_BYTES).from_address(self._pinned_at))

    @contextmanager
    def driver(self) -> Iterator[None]:
        with super().driver():
            call(cu.cuCtxPushCurrent, self.context)  # and popped, for the sake of other libraries on this thread
            try:
                yield
            finally:
                cu.cuCtxPopCurrent()

    def is_out_of_memory(self, error: Exception) -> bool:
        return "OUT_OF_MEMORY" in str(error)

    def free_bytes(self) -> int | None:
        with self.driver():
            error, free, _ = cu.cuMemGetInfo()
        # On a GPU that shares the host's memory, the driver counts the page cache as used.
        return super().free_bytes() if error or self.info().kind == "integrated" else int(free)

    def allocate(self, nbytes: int, lasting: bool = False) -> Buffer:
        if nbytes > self.info().limits["memory_bytes"]:
            raise self.out_of_memory(f"{nbytes:,} bytes are needed")
        with self.driver():
            buffer = CudaBuffer(nbytes, int(call(cu.cuMemAlloc, padded(nbytes))))
        weakref.finalize(buffer, _release, self, cu.cuMemFree, buffer.address).atexit = False
        return buffer

    def write(self, buffer: Buffer, data: Bytes, offset: int = 0) -> None:
        self.flush()
        with self.driver():
            self.write_arguments(buffer, np.ascontiguousarray(data), offset)

    def write_arguments(self, buffer: Any, data: Bytes, offset: int = 0) -> None:
        # The driver has staged pageable memory by the time that this returns.
        call(cu.cuMemcpyHtoDAsync, buffer.address + offset, data.ctypes.data, data.size, self.stream)

    def execute(self, runs: Sequence[CudaRecording], reads: Sequence[Read]) -> tuple[list[Bytes], float]:
        if runs:
            runs[0].launch_with(runs[1:])
        submitted, found, used = time.perf_counter(), [], 0
        for buffer, nbytes, offset in reads:
            if used + nbytes <= PINNED_BYTES:
                data, target, used = self._pinned[used : used + nbytes], self._pinned_at + used, used + nbytes
            else:
                data = np.empty(nbytes, np.uint8)
                target = data.ctypes.data
            call(cu.cuMemcpyDtoHAsync, target, buffer.address + offset, nbytes, self.stream)
            found.append(data)
        call(cu.cuStreamSynchronize, self.stream)
        self.counts["waits"] += 1
        return [data if data.flags.owndata else data.copy() for data in found], submitted

    def copy(self, target: Any, source: Any, nbytes: int) -> None:
        self.flush()
        with self.driver():
            call(cu.cuMemcpyDtoDAsync, target.address, source.address, nbytes, self.stream)
            call(cu.cuStreamSynchronize, self.stream)  # the source may be freed next

    def source(self, kernel: Kernel) -> str:
        return Renderer(kernel).source()

    def build(self, kernel: Kernel) -> Any:
        target = f"nvrtc {compiler.version()} {self.architecture}"
        code = cached(
            target, kernel.digest, lambda: compiler.compile_source(kernel, self.source(kernel), self.architecture)
        )
        image = np.frombuffer(code, np.uint8).copy()
        try:
            module = call(cu.cuModuleLoadData, image.ctypes.data)
            function = call(cu.cuModuleGetFunction, module, kernel.symbol.encode())
        except CudaError as error:
            if not any(word in str(error) for word in REFUSED_CODE):  # else the device is lost, or full
                raise
            raise build_error(kernel, error) from None
        limit = call(cu.cuFuncGetAttribute, cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function)
        if limit < kernel.workgroup:
            raise WorkgroupError(kernel, limit)
        return function

    def record(self, launches: Sequence[Launch]) -> Recording:
        return CudaRecording(self, launches)


class CudaRecording(GpuRecording):
    """The first run launches kernel by kernel, since most eager programs run once. Later runs launch one graph."""

    device: CudaDevice

    def __init__(self, device: CudaDevice, launches: Sequence[Launch]) -> None:
        super().__init__(device, launches)
        self._functions = [device.compile(launch.kernel) for launch in self.launches]
        self._graphs: dict[object, _Graph] = {}
        self._sized: tuple[list[int], tuple[int, bytes]] = ([], (0, b""))
        self._has_run = False

    def bind(self, number: int, arguments: list[Any]) -> None:
        for position, (buffer, (_, offset)) in enumerate(zip(arguments, self.launches[number].buffers, strict=False)):
            self.words[self.starts[number] + 1 + position] = buffer.address + offset

    def submit(self) -> None:
        self._has_run = True
        self._launch_each(self.tasks)
        self.device.counts["submissions"] += self.working

    def launch_with(self, later: Sequence[CudaRecording]) -> None:
        """Starts this and then the others, as one graph."""
        runs = [self, *later]
        if not self._has_run:
            for run in runs:
                run.submit()
            return
        key = tuple([run._graph_key() for run in runs])
        self._graphs[key] = graph = self._graphs.pop(key, None) or self._capture(runs)
        if len(self._graphs) > GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        call(cu.cuGraphLaunch, graph.handle, self.device.stream)
        self.device.counts["submissions"] += 1

    def _graph_key(self) -> tuple[int, bytes]:
        if self._sized[0] is not self.tasks:
            self._sized = self.tasks, (self.table.serial, np.array(list(map(bucket, self.tasks))).tobytes())
        return self._sized[1]

    def _launch_each(self, grids: Sequence[int]) -> None:
        for launch, function, start, grid in zip(self.launches, self._functions, self.starts, grids, strict=True):
            if grid:
                parameters = (self.table.address + 8 * start, self.status.address, 0), (ctypes.c_void_p,) * 3
                threads = launch.kernel.workgroup
                call(cu.cuLaunchKernel, function, grid, 1, 1, threads, 1, 1, 0, self.device.stream, parameters, 0)

    def _capture(self, runs: Sequence[CudaRecording]) -> _Graph:
        # Relaxed, because the garbage collector may free a buffer meanwhile.
        call(cu.cuStreamBeginCapture, self.device.stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            for run in runs:
                run._launch_each(list(map(bucket, run.tasks)))
        finally:
            captured = call(cu.cuStreamEndCapture, self.device.stream)
        try:
            graph = _Graph(call(cu.cuGraphInstantiate, captured, 0))
        finally:
            cu.cuGraphDestroy(captured)
        weakref.finalize(graph, _release, self.device, cu.cuGraphExecDestroy, graph.handle).atexit = False
        return graph


@dataclass(eq=False)
class _Graph:
    handle: Any


def open_device(spec: DeviceSpec) -> Device:
    try:
        call(cu.cuInit, 0)
        if spec.index >= (count := call(cu.cuDeviceGetCount)):
            raise DeviceError(f"there is no device {spec}: the driver lists {count}. {REMEDY}")
    except DeviceError:
        raise
    except (CudaError, RuntimeError) as error:  # the bindings raise RuntimeError where there is no driver
        broken = isinstance(error, CudaError) and not spec.index and not any(word in str(error) for word in NO_GPU)
        failure = UnusableDeviceError if broken else DeviceError
        raise failure(f"there is no device {spec} ({error}). {REMEDY}") from None
    try:
        compiler.check_driver(call(cu.cuDriverGetVersion))
        return CudaDevice(spec)
    except CudaError as error:
        raise UnusableDeviceError(f"{spec} could not be opened ({error}); another program may be holding it") from None
