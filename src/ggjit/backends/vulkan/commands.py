"""Records command buffers, submits them, waits, and checks that the driver ran them all.

Kernels find their buffers and sizes in a table on the device. So a run's command buffer names no buffer, and serves
every later run of about that size. Short ones before and after it, in the same submission, move data in and out.
"""

from __future__ import annotations

import struct
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from ggjit.backends.device import Bytes
from ggjit.backends.gpu import Read, dispatches_per_submission, ended_early, lost_transfer
from ggjit.backends.vulkan.api import info, packed
from ggjit.backends.vulkan.memory import CACHED, MAPPED, Allocator, VulkanBuffer
from ggjit.backends.vulkan.physical import COMPUTE_STAGE, PhysicalDevice

TRANSFER_BYTES = 16 << 20  # the most that one submission writes, and that one read may ask for
SPARE_BYTES = 1 << 20  # for the runs' statuses, which are read with it
MARKS = 1024  # words that the device sets to prove its progress: after the writes, and after each submission
REUSED = 64  # command buffers that are kept
STAGES, HOST_STAGE, COMPUTE, FOR_EVER = 0x800 | 0x1000, 0x4000, 1, (1 << 64) - 1  # the first: shaders and copies
WRITES, READS, HOST_READS = 0x40 | 0x1000, 0x20 | 0x800, 0x2000
PUSHED = struct.Struct("3Q")  # the addresses of a launch's words, the status, and the kernel's constant tables

Dispatch = tuple[bool, int, bytes, tuple[int, int, int]]  # whether a barrier comes first; pipeline, PUSHED and grid
Copy = tuple[int, int, int, int, int]  # from a VkBuffer and an offset, to another, and the count of bytes


@dataclass(eq=False)
class Dispatches:
    """What a recording runs with one set of buffers and sizes."""

    rows: tuple[Dispatch, ...]
    key: bytes  # equal for equal rows, and quick to hash again
    sizes: bytes  # runs with the same sizes take about as long
    seconds: dict[bytes, float]  # the latest time of the work that began with this recording, by its sizes


class Commands:
    """Belongs to one device, and is used under its lock."""

    def __init__(self, name: str, gpu: PhysicalDevice, device: int, family: int, counts: Counter[str]) -> None:
        self._name, self._vk, self._device, self._counts = name, gpu.vk, device, counts
        vk = gpu.vk
        vk.call("GetDeviceQueue", device, family, 0, queue := packed("8x"))
        (self._queue,) = struct.unpack("P", queue)
        self._fence = packed("Q", vk.get("CreateFence", device, info("FenceCreateInfo", "I", 0), 0))
        pool = info("CommandPoolCreateInfo", "II", 0, family)
        self._lasting, self._passing = (vk.get("CreateCommandPool", device, pool, 0) for _ in range(2))
        pushed = packed("III", COMPUTE_STAGE, 0, PUSHED.size)
        self.layout = vk.get(
            "CreatePipelineLayout", device, info("PipelineLayoutCreateInfo", "IIPIP", 0, 0, 0, 1, pushed), 0
        )
        self._ordered, self._to_host = (info("MemoryBarrier", "II", WRITES, to) for to in (READS | WRITES, HOST_READS))
        self._reused: dict[bytes, int] = {}
        self._spare, self._taken = list[int](), 0  # command buffers that are recorded anew each time
        self._writes: list[tuple[VulkanBuffer, Copy]] = []
        self._dead: list[Callable[[], None]] = []
        self._is_busy = self._is_lost = self.is_inherited = False
        self.submitted_at = 0.0
        self.allocator = Allocator(gpu, device, self._when_idle)
        self._staging = self.allocator.block(TRANSFER_BYTES, [MAPPED])
        self._readback = self.allocator.block(4 * MARKS + TRANSFER_BYTES + SPARE_BYTES, [MAPPED | CACHED, MAPPED])
        assert self._readback.mapped is not None
        self._marks, self._results = self._readback.mapped[: 4 * MARKS].view(np.uint32), self._readback.mapped
        self._marks[:] = 0

    def _when_idle(self, release: Callable[[], None]) -> None:
        """Runs from the garbage collector, on any thread."""
        if self._is_busy:
            self._dead.append(release)
        elif not self.is_inherited:
            release()

    def drain(self) -> None:
        """Finishes what an interruption has left."""
        if self._is_busy:
            self._vk.check("QueueWaitIdle", self._queue)
            self._settle()

    def _settle(self) -> None:
        if self._marks[0]:  # wherever Ctrl-C landed, each write is made exactly once
            self._writes = []
        self._marks[:] = 0
        self._is_busy = False
        while self._dead:
            self._dead.pop()()

    def write(self, buffer: VulkanBuffer, data: Bytes, offset: int) -> None:
        """Takes effect before the next run."""
        self.drain()
        start = buffer.start + offset
        if buffer.block.mapped is not None:
            buffer.block.mapped[start : start + data.size] = data
            return
        for at in range(0, data.size, TRANSFER_BYTES):
            part, (_, used, _, _, last) = (
                data[at : at + TRANSFER_BYTES],
                self._writes[-1][1] if self._writes else [0] * 5,
            )
            used += last + -last % 16
            if used + part.size > TRANSFER_BYTES:
                self.run((), (), ())
                used = 0
            assert self._staging.mapped is not None
            self._staging.mapped[used : used + part.size] = part
            self._writes.append((buffer, (self._staging.handle, used, buffer.block.handle, start + at, part.size)))

    def run(self, runs: Sequence[Dispatches], copies: Sequence[Copy], reads: Sequence[Read]) -> list[Bytes]:
        """Makes the writes, runs the dispatches and then the copies, waits once, and returns what was read."""
        if self._is_lost:
            raise lost_transfer(self._name)
        self.drain()
        vk, at, places, copies = self._vk, 4 * MARKS, [], list(copies)
        for buffer, nbytes, offset in reads:
            copies.append((buffer.block.handle, buffer.start + offset, self._readback.handle, at, nbytes))
            places.append(slice(at, at + nbytes))
            at += nbytes + -nbytes % 16
        while len(self._reused) > REUSED:
            oldest = self._reused.pop(next(iter(self._reused)))
            vk.call("FreeCommandBuffers", self._device, self._lasting, 1, packed("P", oldest))
        vk.check("ResetCommandPool", self._device, self._passing, 0)
        vk.check("ResetFences", self._device, 1, self._fence)
        began, sizes, self._taken = time.perf_counter(), b"".join([each.sizes for each in runs]), 0
        count = sum([len(each.rows) for each in runs])
        most = max(
            dispatches_per_submission(count, runs[0].seconds.get(sizes) if runs else None), count // (MARKS - 1) + 1
        )
        starts, self._is_busy = range(0, count or 1, most), True
        rows = [row for each in runs for row in each.rows] if len(starts) > 1 else []
        for mark, start in enumerate(starts, 1):
            buffers = [self._staged_writes()] if self._writes and not start else []
            buffers += [] if rows else [self._reusable(each) for each in runs if each.rows]
            with self._recording() as buffer:
                self._dispatch(buffer, rows[start : start + most])
                self._finish(buffer, copies if start == starts[-1] else (), mark)
            listed = packed(f"{len(buffers) + 1}P", *buffers, buffer)
            submission = info("SubmitInfo", "IPPIPIP", 0, 0, 0, len(buffers) + 1, listed, 0, 0)
            fence = struct.unpack("Q", self._fence)[0] if start == starts[-1] else 0
            vk.check("QueueSubmit", self._queue, 1, submission, fence)
        self._counts.update(submissions=len(starts), waits=1)
        self.submitted_at = time.perf_counter()
        vk.check("WaitForFences", self._device, 1, self._fence, True, FOR_EVER)
        self._is_lost = bool(self._writes) and not self._marks[0]
        is_done = self._marks[1 : 1 + len(starts)].all()
        self._settle()
        if runs:
            runs[0].seconds[sizes] = time.perf_counter() - began if is_done else np.inf
        if self._is_lost or not is_done:
            raise (lost_transfer if self._is_lost else ended_early)(self._name)
        return [self._results[place].copy() for place in places]

    def _new(self, pool: int) -> int:
        return self._vk.get(
            "AllocateCommandBuffers", self._device, info("CommandBufferAllocateInfo", "QII", pool, 0, 1)
        )

    @contextmanager
    def _recording(self, buffer: int = 0) -> Iterator[int]:
        if not buffer:
            if self._taken == len(self._spare):
                self._spare.append(self._new(self._passing))
            buffer, self._taken = self._spare[self._taken], self._taken + 1
        self._vk.check("BeginCommandBuffer", buffer, info("CommandBufferBeginInfo", "IP", 0, 0))
        yield buffer
        self._vk.check("EndCommandBuffer", buffer)

    def _reusable(self, run: Dispatches) -> int:
        if not (buffer := self._reused.pop(run.key, 0)):
            with self._recording(self._new(self._lasting)) as buffer:
                self._dispatch(buffer, run.rows)
        self._reused[run.key] = buffer
        return buffer

    def _staged_writes(self) -> int:
        with self._recording() as buffer:
            written = set[VulkanBuffer]()
            for target, copy in self._writes:
                if not written or target in written:
                    self._barrier(buffer)
                written.add(target)
                self._copy(buffer, *copy)
            self._finish(buffer, (), 0)
        return buffer

    def _barrier(self, buffer: int) -> None:
        self._vk.call("CmdPipelineBarrier", buffer, STAGES, STAGES, 0, 1, self._ordered, 0, 0, 0, 0)

    def _copy(self, buffer: int, source: int, start: int, target: int, at: int, nbytes: int) -> None:
        if nbytes:
            self._vk.call("CmdCopyBuffer", buffer, source, target, 1, struct.pack("3Q", start, at, nbytes))

    def _dispatch(self, buffer: int, rows: Sequence[Dispatch]) -> None:
        call = self._vk.call
        for waits, pipeline, pushed, grid in rows:
            if waits:
                self._barrier(buffer)
            call("CmdBindPipeline", buffer, COMPUTE, pipeline)
            call("CmdPushConstants", buffer, self.layout, COMPUTE_STAGE, 0, PUSHED.size, pushed)
            call("CmdDispatch", buffer, *grid)

    def _finish(self, buffer: int, copies: Sequence[Copy], mark: int) -> None:
        self._barrier(buffer)
        for copy in copies:
            self._copy(buffer, *copy)
        self._vk.call("CmdFillBuffer", buffer, self._readback.handle, 4 * mark, 4, 1)
        self._vk.call("CmdPipelineBarrier", buffer, STAGES, HOST_STAGE, 0, 1, self._to_host, 0, 0, 0, 0)
