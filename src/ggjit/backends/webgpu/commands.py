"""Submits dispatches and copies to a wgpu queue, waits for them, and checks that the driver ran them all.

macOS ends a command buffer that runs too long, and wgpu does not report it. So each submission's compute pass ends by
adding one to a counter, which is read back with the results.

This calls wgpu-native through wgpu-py's private handles, which is why wgpu's version is bounded.
"""

from __future__ import annotations

import ctypes
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray
from wgpu.backends.wgpu_native._api import GPUShaderModule, ffi, lib, libf

from ggjit.backends.cpu.target import host
from ggjit.backends.device import Bytes
from ggjit.backends.gpu import dispatches_per_submission, ended_early, lost_transfer
from ggjit.system import process

READBACK_BYTES = 1 << 20  # a larger read gets a buffer of its own
BOUNDS_CHECKS = 1  # WGPUShaderRuntimeChecks_BoundsChecks
NAP_SECONDS = 5e-5
COUNTER_STEP = 1 << 16  # between the counter's first values, so that an earlier count cannot pass for this one
COUNT = """@group(0) @binding(0) var<storage, read_write> counter: u32;
@compute @workgroup_size(1) fn main() { counter += 1u; }"""

Range = tuple[Any, int, int]  # a wgpu buffer, an offset and a size, in bytes of whole words
Copy = tuple[Any, int, Any, int, int]  # the arguments of copy_buffer_to_buffer


def address(wgpu_object: Any) -> int:
    return int(ffi.cast("uintptr_t", wgpu_object._internal))


def shader_module(device: Any, code: str) -> Any:
    """`create_shader_module` with its checks of bounds, but without the counter that it adds to every loop.

    That counter has 64 bits, so it ends no loop in practice. It keeps a compiler from assuming that a hostile shader's
    loop ends, and a driver from unrolling ours, which are all counted.
    """
    text = ffi.from_buffer(code.encode())
    source = ffi.new("WGPUShaderSourceWGSL *", [[ffi.NULL, lib.WGPUSType_ShaderSourceWGSL], [text, len(text)]])
    descriptor = ffi.new("WGPUShaderModuleDescriptor *", [ffi.addressof(source[0], "chain")])
    return GPUShaderModule(
        "", libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, BOUNDS_CHECKS), device
    )


@cache
def _native() -> tuple[Any, list[int], Any]:
    """commands.ll's encoder, the functions that it calls, and its callback."""
    text = Path(__file__).with_suffix(".ll").read_text()
    encode, mapped = host().load_text(text, "ggjit_encode", "ggjit_mapped")
    names = [f"wgpuComputePassEncoder{each}" for each in ("SetPipeline", "SetBindGroup", "DispatchWorkgroups")]
    functions = [int(ffi.cast("uintptr_t", getattr(lib, name))) for name in names]
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6)(encode), functions, ffi.cast("WGPUBufferMapCallback", mapped)


@dataclass(eq=False)
class Dispatches:
    """What a recording runs with one set of buffers and sizes."""

    rows: NDArray[np.int64]  # as %dispatch in commands.ll; the recording keeps those objects alive
    sizes: bytes  # runs with the same sizes take about as long
    seconds: dict[bytes, float]  # the latest time of each submission that began with this recording, by its sizes
    # What was last submitted after these, and once that has repeated, a command buffer that is ready to do it again.
    again: tuple[object, Any] = field(default=(None, None), repr=False)


class Commands:
    """Belongs to one device, and is used under its lock."""

    def __init__(self, name: str, device: Any, counts: Counter[str]) -> None:
        self._name, self._device, self._counts = name, device, counts
        # On Metal, wgpu's own wait sleeps 1 ms at a time, and never ends if the last command buffer has failed.
        self.blocks = device.adapter.info["backend_type"] != "Metal"
        usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
        self._counter, self._first = device.create_buffer(size=4, usage=usage), np.zeros(1, np.uint32)
        compute = {"module": device.create_shader_module(code=COUNT), "entry_point": "main"}
        self._pipeline = device.create_compute_pipeline(layout="auto", compute=compute)
        entries = [{"binding": 0, "resource": {"buffer": self._counter, "offset": 0, "size": 4}}]
        self._group = device.create_bind_group(layout=self._pipeline.get_bind_group_layout(0), entries=entries)
        self._count = np.array([[address(self._pipeline), address(self._group), 1, 1, 1]], np.int64)
        self._mapped = ffi.new("int32_t *")
        process.never_free(self._mapped)  # an abandoned read may still be answered
        fields = {"callback": _native()[2], "userdata1": self._mapped, "userdata2": self._mapped}
        self._callback = ffi.new(
            "WGPUBufferMapCallbackInfo *", {"mode": lib.WGPUCallbackMode_AllowProcessEvents, **fields}
        )
        self._readback: Any = None  # None while it is in use, so that an interrupted read's is not used again
        self._is_lost = False
        self.submitted_at = 0.0

    def write(self, buffer: Any, offset: int, data: NDArray[Any]) -> None:
        """Takes effect before the next submission."""
        libf.wgpuQueueWriteBuffer(
            self._device.queue._internal, buffer._internal, offset, ffi.from_buffer(data), data.nbytes
        )

    def drain(self) -> None:
        while not libf.wgpuDevicePoll(self._device._internal, self.blocks, ffi.NULL) & 1:
            time.sleep(NAP_SECONDS)

    def run(self, runs: Sequence[Dispatches], copies: Sequence[Copy], reads: Sequence[Range]) -> Bytes:
        """Runs the dispatches and then the copies, waits once, and returns the bytes of all the reads."""
        if self._is_lost:
            raise lost_transfer(self._name)
        kept, self._readback = self._readback, None
        if kept is None:
            self.drain()
            kept = self._new_readback(READBACK_BYTES)
        total = sum([size for _, _, size in reads])
        readback, at, copies = kept if total < READBACK_BYTES else self._new_readback(total + 4), 0, list(copies)
        for buffer, offset, size in (*reads, (self._counter, 0, 4)):
            copies.append((buffer, offset, readback, at, size))
            at += size
        self._first += COUNTER_STEP
        self.write(self._counter, 0, self._first)
        began, sizes = time.perf_counter(), b"".join([each.sizes for each in runs])
        submissions = self._submit(runs, copies, runs[0].seconds.get(sizes) if runs else None)
        data = self._read(readback, total + 4)
        self._readback = kept
        counted = int((data[total:].view(np.uint32) - self._first)[0])
        if runs:
            runs[0].seconds[sizes] = time.perf_counter() - began if counted == submissions else np.inf
        if counted > submissions:  # the counter's first value or its copy was dropped, and so may a tensor's data be
            self._is_lost = True
            raise lost_transfer(self._name)
        if counted < submissions:
            raise ended_early(self._name)
        return data[:total]

    def _new_readback(self, nbytes: int) -> Any:
        return self._device.create_buffer(size=nbytes, usage=wgpu.BufferUsage.COPY_DST | wgpu.BufferUsage.MAP_READ)

    def _submit(self, runs: Sequence[Dispatches], copies: list[Copy], seconds: float | None) -> int:
        """Cuts the dispatches into submissions that are short enough, and returns how many there were."""
        rows = np.concatenate([self._count[:0], *[each.rows for each in runs]])
        most = dispatches_per_submission(len(rows), seconds)
        starts = range(0, len(rows) or 1, most)
        if len(starts) > 1 or not runs:
            for start in starts:
                self._queue(self._encode(rows[start : start + most], copies if start == starts[-1] else ()))
            return len(starts)
        # A command buffer serves only once. When work repeats, the next is encoded while the device runs this one.
        work, (last, ready), runs[0].again = (runs[1:], copies), runs[0].again, (None, None)
        self._queue((ready if work == last else None) or self._encode(rows, copies))
        runs[0].again = work, self._encode(rows, copies) if work == last else None
        return 1

    def _encode(self, rows: NDArray[np.int64], copies: Sequence[Copy]) -> Any:
        encode, functions, _ = _native()
        encoder = self._device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for part in (rows, self._count) if len(rows) else (self._count,):
            encode(*functions, address(compute), part.ctypes.data, len(part))
        compute.end()
        for each in copies:
            encoder.copy_buffer_to_buffer(*each)
        return encoder.finish()  # which raises for any bad command; submitting one would abort the process

    def _queue(self, command_buffer: Any) -> None:
        libf.wgpuQueueSubmit(self._device.queue._internal, 1, [command_buffer._internal])
        self._counts["submissions"] += 1
        self.submitted_at = time.perf_counter()

    def _read(self, readback: Any, nbytes: int) -> Bytes:
        self._counts["waits"] += 1
        self._mapped[0], handle = 0, readback._internal
        libf.wgpuBufferMapAsync(handle, lib.WGPUMapMode_Read, 0, nbytes, self._callback[0])
        self.drain()
        if self._mapped[0] != lib.WGPUMapAsyncStatus_Success:
            raise RuntimeError("a result could not be read")
        data = np.frombuffer(ffi.buffer(lib.wgpuBufferGetConstMappedRange(handle, 0, nbytes), nbytes), np.uint8).copy()
        libf.wgpuBufferUnmap(handle)
        return data
