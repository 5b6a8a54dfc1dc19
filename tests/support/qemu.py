"""A CPU device whose kernels and runner are Arm machine code, run by qemu-user.

All memory is one shared file, which this process and each emulator map at the same address. An emulator is a thread of
the pool: it reads a function's address and arguments from a pipe, calls it, and answers with a byte.
"""

import ctypes
import mmap
import os
import shutil
import struct
import subprocess
import threading

import numpy as np

from ggjit.backends import Recording
from ggjit.backends.cpu import CpuDevice
from ggjit.backends.cpu.buffers import host_buffer
from ggjit.backends.cpu.pool import Pool, Runner, runner_text
from ggjit.backends.device import check_status
from support.devices import absent

ADDRESS, SIZE = 0x2000_0000_0000, 1 << 32  # far from what either kind of process maps. Only touched pages exist.
PAGE = 4096

HARNESS = """
; mov x8, x6; svc 0; ret
@syscall = constant [3 x i32] [i32 u0xaa0603e8, i32 u0xd4000001, i32 u0xd65f03c0], section ".text"

define void @_start() nounwind {
  %words = alloca [5 x i64]
  %at = ptrtoint ptr %words to i64
  call i64 @syscall(i64 ADDRESS, i64 SIZE, i64 7, i64 17, i64 FILE, i64 0, i64 222) ; mmap: executable, shared, fixed
  br label %next
next:
  %count = call i64 @syscall(i64 0, i64 %at, i64 40, i64 0, i64 0, i64 0, i64 63) ; read
  %more = icmp eq i64 %count, 40
  br i1 %more, label %call, label %exit
call:
  %all = load [5 x i64], ptr %words
  %address = extractvalue [5 x i64] %all, 0
  %a = extractvalue [5 x i64] %all, 1
  %b = extractvalue [5 x i64] %all, 2
  %c = extractvalue [5 x i64] %all, 3
  %d = extractvalue [5 x i64] %all, 4
  %function = inttoptr i64 %address to ptr
  call void %function(i64 %a, i64 %b, i64 %c, i64 %d)
  call i64 @syscall(i64 1, i64 %at, i64 1, i64 0, i64 0, i64 0, i64 64) ; write
  br label %next
exit:
  call i64 @syscall(i64 0, i64 0, i64 0, i64 0, i64 0, i64 0, i64 93)
  unreachable
}
"""
YIELD = struct.pack("<3I", 0xD2800F88, 0xD4000001, 0xD65F03C0)  # mov x8, sched_yield; svc 0; ret


class Emulated(CpuDevice):
    """`model` is qemu's name for a processor, which stops at any instruction that it lacks."""

    def __init__(self, target, model, folder, threads=2):
        if not all(map(shutil.which, ("qemu-aarch64", "ld.lld"))):
            absent("qemu-user and lld are needed")
        super().__init__(target)
        self.threads, self._folder, self._used, self._taking = threads, folder, 0, threading.Lock()
        file = os.memfd_create("emulated")
        os.ftruncate(file, SIZE)
        map_at = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)(("mmap", ctypes.CDLL(None)))
        assert map_at(ADDRESS, SIZE, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file, 0) == ADDRESS
        self._memory = np.frombuffer((ctypes.c_uint8 * SIZE).from_address(ADDRESS), np.uint8)
        text = HARNESS.replace("ADDRESS", str(ADDRESS)).replace("SIZE", str(SIZE)).replace("FILE", str(file))
        command = ["qemu-aarch64", "-cpu", model, self._link(target.assemble(text), "harness")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._emulators = [subprocess.Popen(command, pass_fds=[file], cwd=folder, **pipes) for _ in range(threads)]
        os.close(file)
        runner = target.assemble(runner_text(target))
        run, serve = self._load(runner, "ggjit_run"), self._load(runner, "ggjit_serve")
        self.pool = Pool(
            threads,
            Runner(
                lambda *words: self._call(0, run, *words),
                lambda pool, me, scratch: self._call(me, serve, pool, me, scratch, 0),
                [self.place(YIELD, PAGE).ctypes.data] * 2,
                self._take,
            ),
        )

    def close(self):
        self._stop()
        self.pool.close()
        ctypes.CDLL(None).munmap(ctypes.c_void_p(ADDRESS), ctypes.c_size_t(SIZE))

    def _stop(self):
        for emulator in self._emulators:
            emulator.kill()
            emulator.wait()
        self._emulators = []

    def _call(self, thread, *words):
        for emulator in self._emulators[thread : thread + 1]:
            emulator.stdin.write(struct.pack("<5q", *words))
            if not emulator.stdout.read(1):
                self._stop()  # the others would wait for its chunks for ever
        assert self._emulators or thread, "the emulator died: an illegal instruction, or a bad address"

    def _take(self, nbytes, align=128):
        with self._taking:
            start = self._used + -self._used % align
            self._used = start + nbytes + -nbytes % align
        assert self._used <= SIZE
        return self._memory[start : start + nbytes]

    def place(self, content, align=128):
        array = self._take(len(content), align)
        array[:] = np.frombuffer(content, np.uint8)
        return array

    def _link(self, code, name, *options):
        """With no library, so that a call to one is an error."""
        (self._folder / "code.o").write_bytes(code)
        subprocess.run(["ld.lld", "code.o", "-o", name, *options], cwd=self._folder, check=True)
        return self._folder / name

    def _load(self, code, symbol):
        room = self._take(len(code) + PAGE, PAGE)  # qemu watches a page of code for writes, so nothing shares one
        options = "--omagic", f"--entry={symbol}", f"--image-base={room.ctypes.data:#x}"
        image = self._link(code, "image", *options).read_bytes()
        entry, headers, count = struct.unpack_from("<24xQQ16xH", image)
        for kind, offset, address, size in struct.iter_unpack("<I4xQQ8xQ16x", image[headers : headers + 56 * count]):
            if kind == 1:  # PT_LOAD
                room[address - room.ctypes.data :][:size] = np.frombuffer(image, np.uint8, size, offset)
        return entry

    def allocate(self, nbytes, lasting=False):
        return host_buffer(self._take(nbytes))

    allocate_unpooled = allocate

    def adopt(self, mapping, offset, nbytes):
        return self.upload(np.frombuffer(mapping, np.uint8, nbytes, offset))

    def compile(self, kernel):
        with self._lock:
            if kernel.digest not in self._addresses:
                self._addresses[kernel.digest] = self._load(self.target.assemble(self.source(kernel)), kernel.symbol)
            return self._addresses[kernel.digest]

    def record(self, launches):
        return _Remote(self, launches)


class _Remote(Recording):
    def __init__(self, device, launches):
        self._device, self._launches = device, launches

    def run(self, buffers, values, threads=None):
        def place(words):
            return self._device.place(np.array(words, np.int64).tobytes())

        status, steps = place([0, 0]), []
        for launch in self._launches:
            arguments = launch.buffers[: launch.kernel.buffer_count]
            addresses = [(buffers[at] if isinstance(at, int) else at).address + offset for at, offset in arguments]
            words = place([status.ctypes.data, *addresses, *values[list(launch.scalars)]])
            kernel, tasks = max(launch.forms, key=lambda form: values[form[1]])
            steps += self._device.compile(kernel), words.ctypes.data, values[tasks], 0
        self._device.pool.run(place(steps).ctypes.data, len(self._launches))
        check_status(status.view(np.int32))
