"""Buffers, pipelines and recordings on a wgpu device."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import wgpu

from ggjit.backends.device import Buffer, Bytes, Launch, Recording
from ggjit.backends.device_spec import DeviceSpec, power_of_two
from ggjit.backends.gpu import TIMED_SIZES, BatchingDevice, GpuRecording, Kind, Read, build_error, grid_for, padded
from ggjit.backends.webgpu.capabilities import capabilities_of
from ggjit.backends.webgpu.commands import Commands, Dispatches, address, shader_module
from ggjit.backends.webgpu.render import (
    Renderer,
    Segments,
    binding_count,
    bound_memories,
    constant_memories,
    table_words,
)
from ggjit.errors import UnsupportedError
from ggjit.lang import Kernel
from ggjit.lang.ir import Memory

USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
LARGEST_TENSOR = (1 << 31) - 1  # bytes: WGSL's offsets are i32
TRANSFER_BYTES = 64 << 20  # the most that passes through staging memory at once


@dataclass(eq=False)
class Segmented(Buffer):
    segments: list[Any]


class WebGpuDevice(BatchingDevice):
    DRIVER_ERRORS = (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError)  # the last from a buffer that cannot be mapped
    arena_bytes = 0  # one buffer cannot be bound both read-only and writable, even for ranges that are apart

    def __init__(self, spec: DeviceSpec, device: Any, kind: Kind) -> None:
        own, info = device.limits, device.adapter.info
        self.handle = device
        binding = min(own["max-storage-buffer-binding-size"], own["max-buffer-size"])
        self.segment_bytes = power_of_two(spec.limit("binding", binding))
        self.bindings = spec.limit("bindings", own["max-storage-buffers-per-shader-stage"])
        self.grid = spec.limit("grid", own["max-compute-workgroups-per-dimension"])
        caps = capabilities_of(device)
        limits = {"binding_bytes": self.segment_bytes, "bindings": self.bindings, "grid": self.grid}
        super().__init__(spec, caps, f"{info['device']} ({info['backend_type']})", kind, limits)
        self.driver_version = f"{info['vendor']} {info['description']} wgpu {wgpu.__version__}"
        self._pipelines: dict[tuple[str, Segments], Any] = {}
        self._constants: dict[Memory, Any] = {}
        self._staged = 0  # bytes written since the last wait
        with self.driver():
            self.commands = Commands(self.name, device, self.counts)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, wgpu.GPUOutOfMemoryError) or "not enough memory" in str(error).lower()

    def drain(self) -> None:
        self.commands.drain()

    def after_fork(self) -> None:
        super().after_fork()
        wgpu.GPUObjectBase.__del__ = lambda _: None  # also for what a read has left to the garbage collector

    def bindings_for(self, nbytes: int) -> int:
        return -(-padded(nbytes) // self.segment_bytes)

    def allocate(self, nbytes: int, lasting: bool = False) -> Buffer:
        if nbytes > LARGEST_TENSOR:
            raise self.out_of_memory(f"{nbytes:,} bytes are needed, and a tensor there holds under 2 GiB")
        total, most = padded(nbytes), self.segment_bytes

        def make() -> Buffer:
            segments = [
                self.handle.create_buffer(size=min(most, total - at), usage=USAGE) for at in range(0, total, most)
            ]
            buffer = Segmented(nbytes, segments)
            weakref.finalize(buffer, self._destroy, segments).atexit = False
            return buffer

        return self.allocated(nbytes, make)

    def _destroy(self, segments: list[Any]) -> None:
        """A bind group would otherwise keep the memory until its recording next runs: all of a cache that has grown."""
        for segment in () if self.is_inherited else segments:
            segment.destroy()

    def _pieces(self, buffer: Any, start: int, end: int) -> Iterator[tuple[Any, int, slice]]:
        """For a range of whole words: each segment that it touches, the offset there, and that part of the range."""
        step, at = min(self.segment_bytes, TRANSFER_BYTES), start
        while at < end:
            stop = min(end, at - at % step + step)
            yield buffer.segments[at // self.segment_bytes], at % self.segment_bytes, slice(at - start, stop - start)
            at = stop

    def write(self, buffer: Buffer, data: Bytes, offset: int = 0) -> None:
        self.flush()
        end = offset + data.size
        head, tail = offset % 4, -end % 4
        if head or tail:  # copies move whole words, so the bytes around the data must go along
            after = np.zeros(tail, np.uint8) if end >= buffer.nbytes else self.read(buffer, tail, end)
            data = np.concatenate([self.read(buffer, head, offset - head), data, after])
        with self.driver():
            for segment, at, part in self._pieces(buffer, offset - head, end + tail):
                self.commands.write(segment, at, np.ascontiguousarray(data[part]))
                self._staged += part.stop - part.start
                if self._staged >= TRANSFER_BYTES:  # wgpu keeps a copy of each write until it is waited for
                    self.read(buffer, 1)

    def write_arguments(self, buffer: Buffer, data: Bytes) -> None:
        for segment, at, part in self._pieces(buffer, 0, data.size):
            self.commands.write(segment, at, data[part])

    def read(self, buffer: Buffer, nbytes: int, offset: int = 0) -> Bytes:
        return self.read_in_parts(buffer, nbytes, offset, TRANSFER_BYTES)

    def execute(self, runs: Sequence[WebGpuRecording], reads: Sequence[Read]) -> tuple[list[Bytes], float]:
        ranges, places, total = [], [], 0
        for buffer, nbytes, offset in reads:
            start, end = offset - offset % 4, offset + nbytes + -(offset + nbytes) % 4
            ranges += [(segment, at, part.stop - part.start) for segment, at, part in self._pieces(buffer, start, end)]
            places.append((total + offset - start, nbytes))
            total += end - start
        data, self._staged = self.commands.run([run.submit() for run in runs], (), ranges), 0
        return [data[at : at + nbytes] for at, nbytes in places], self.commands.submitted_at

    def copy(self, target: Any, source: Any, nbytes: int) -> None:
        self.flush()
        whole = nbytes - nbytes % 4
        pieces = zip(self._pieces(target, 0, whole), self._pieces(source, 0, whole), strict=True)
        copies = [(old, at, new, at, part.stop - part.start) for (new, at, part), (old, _, _) in pieces]
        with self.driver():
            self.commands.run((), copies, ())
        self.write(target, self.read(source, nbytes - whole, whole), whole)

    def source(self, kernel: Kernel, segments: Segments | None = None) -> str:
        return Renderer(kernel, segments or (None,) * len(bound_memories(kernel)), self.segment_bytes).source()

    def build(self, kernel: Kernel) -> Any:
        return self.pipeline(kernel, (None,) * len(bound_memories(kernel)))

    def pipeline(self, kernel: Kernel, segments: Segments) -> tuple[Any, Any]:
        """The pipeline, and its bind groups' layout."""
        if (kernel.digest, segments) not in self._pipelines:
            kinds = ["uniform"]
            for memory, bound in zip(bound_memories(kernel), segments, strict=True):
                kinds += ["storage" if kernel.memories[memory] else "read-only-storage"] * binding_count(bound)
            kinds += ["uniform"] * len(constant_memories(kernel))
            entries = [
                {"binding": n, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for n, kind in enumerate(kinds)
            ]
            layout = self.handle.create_bind_group_layout(entries=entries)
            try:
                module = shader_module(self.handle, self.source(kernel, segments))
                pipeline = self.handle.create_compute_pipeline(
                    layout=self.handle.create_pipeline_layout(bind_group_layouts=[layout]),
                    compute={"module": module, "entry_point": "main"},
                )
            except (wgpu.GPUError, wgpu.GPUPipelineError) as error:
                raise build_error(kernel, error) from None
            self._pipelines[kernel.digest, segments] = pipeline, layout
        return self._pipelines[kernel.digest, segments]  # type: ignore[no-any-return]

    def constant(self, memory: Memory) -> Any:
        """The buffer that holds a constant table."""
        if memory not in self._constants:
            with self.driver():
                content = memory.content + bytes(-memory.nbytes % 16)
                self._constants[memory] = self.handle.create_buffer_with_data(data=content, usage=USAGE)
        return self._constants[memory]

    def record(self, launches: Sequence[Launch]) -> Recording:
        return WebGpuRecording(self, launches)


class WebGpuRecording(GpuRecording):
    """Bind groups are kept. Commands are encoded anew for each run, since submitting them twice aborts the process."""

    WORD = np.int32
    device: WebGpuDevice

    def __init__(self, device: WebGpuDevice, launches: Sequence[Launch]) -> None:
        # Slots of one size, a power of two, so that none straddles two segments of the table.
        longest = max((1 + len(launch.buffers) + len(launch.scalars) for launch in launches), default=1)
        slot = max(device.handle.limits["min-uniform-buffer-offset-alignment"] // 4, 2 * power_of_two(longest), 4)
        super().__init__(device, launches, slot)
        self._prepared: list[Any] = [None] * len(self.launches)
        self._seconds: dict[bytes, float] = {}
        self._dispatches: tuple[list[int], Dispatches] | None = None  # with the `tasks` that they were made for

    def bind(self, number: int, arguments: list[Any]) -> None:
        launch, device = self.launches[number], self.device
        kernel = launch.kernel
        buffers = [
            arguments[each.index] if each.space == "argument" else self.status for each in bound_memories(kernel)
        ]
        which, start = divmod(4 * self.starts[number], device.segment_bytes)
        dispatches = []
        for segments in self._passes(launch, buffers):
            pipeline, layout = device.pipeline(kernel, segments)
            resources = [{"buffer": self.table.segments[which], "offset": start, "size": 4 * table_words(kernel)}]
            for buffer, bound in zip(buffers, segments, strict=True):
                resources += [
                    {"buffer": buffer.segments[n], "offset": 0, "size": buffer.segments[n].size} for n in bound or [0]
                ]
            tables = map(device.constant, constant_memories(kernel))
            resources += [{"buffer": each, "offset": 0, "size": each.size} for each in tables]
            entries = [{"binding": n, "resource": resource} for n, resource in enumerate(resources)]
            group = device.handle.create_bind_group(layout=layout, entries=entries)
            dispatches.append((address(pipeline), address(group), (pipeline, group)))
        self._prepared[number] = dispatches

    def _passes(self, launch: Launch, buffers: list[Segmented]) -> Iterator[Segments]:
        """The segments to bind: all in one dispatch or, if too many, one dispatch for each part of the output."""
        kernel, bindings, size = launch.kernel, self.device.bindings, self.device.segment_bytes
        memories = bound_memories(kernel)
        whole = [range(len(buffer.segments)) if len(buffer.segments) > 1 else None for buffer in buffers]
        for n, memory in enumerate(memories):
            if launch.touched and whole[n]:
                span, offset = launch.touched[memory.index], launch.buffers[memory.index][1]
                whole[n] = range((offset + span[0]) // size, (offset + span[-1]) // size + 1)
        needed = sum(map(binding_count, whole))
        if needed <= bindings:
            yield tuple(whole)
            return
        output = next(n for n, each in enumerate(memories) if each.space == "argument" and kernel.memories[each])
        written = whole[output] or range(1)
        spare = bindings - (needed - len(written))
        if spare < 1:
            raise UnsupportedError(
                f"the inputs of {kernel.name} fill all {bindings} bindings of {size:,} bytes that {self.device} has; "
                "use smaller tensors or another device"
            )
        for first in range(0, len(written), spare):
            yield (*whole[:output], written[first : first + spare], *whole[output + 1 :])

    def submit(self) -> Dispatches:
        if self._dispatches is None or self._dispatches[0] is not self.tasks:
            most = self.device.grid
            rows = [
                (pipeline, group, *((tasks, 1, 1) if tasks <= most else grid_for(tasks, most)))
                for dispatches, tasks in zip(self._prepared, self.tasks, strict=True)
                if tasks
                for pipeline, group, _ in dispatches
            ]
            if len(self._seconds) >= TIMED_SIZES:
                self._seconds.clear()
            assert self._values is not None
            made = Dispatches(np.array(rows, np.int64).reshape(-1, 5), self._values.tobytes(), self._seconds)
            self._dispatches = self.tasks, made
        return self._dispatches[1]
