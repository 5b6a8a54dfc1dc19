"""Persistent worker threads. They spin in native code (runner.ll) while work keeps coming, and else sleep in Python."""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from ggjit.backends.cpu.render import SCRATCH_BYTES
from ggjit.backends.cpu.target import Target, host
from ggjit.system import machine, process

THREADS, YIELD, SLEEP, COMING, PROFILING, FIRST_STEP = 0, 1, 2, 3, 4, 7  # words of the pool's first line
LINE_BYTES = 128
GROUP = 8  # threads that share a counter and a polled line
TUNING = {
    "GROUP": GROUP,
    "CHUNKS_PER_THREAD": 32,  # claimed in 12 goes, each of which costs an atomic operation and a call
    "PATIENCE": 8,  # spins before a thread takes another's chunks, so that short steps stay where they are
    "TURNS_BEFORE_YIELD": 512,  # some microseconds: longer than the usual wait at the end of a step
    "LONG_WAIT": 1024,  # spins before a thread visits every other, in case nobody near that one is running
    "NAP_MICROSECONDS": 50,
    "TURNS_BEFORE_SLEEP": 100_000,  # a few milliseconds: longer than Python takes between two tokens
}


def runner_text(target: Target) -> str:
    pause = ("llvm.x86.sse2.pause", "", "") if target.is_x86 else ("llvm.aarch64.isb", "i32", "i32 15")
    text = (Path(__file__).parent / "runner.ll").read_text()
    for name, value in {"PAUSE_TYPE": pause[1], "PAUSE_ARGUMENT": pause[2], "PAUSE": pause[0], **TUNING}.items():
        text = text.replace(name, str(value))
    return text


@dataclass(frozen=True)
class Runner:
    """runner.ll's two functions, and what they need from the process that they run in."""

    run: Callable[[int, int, int, int], None]
    serve: Callable[[int, int, int], None]
    waiting_functions: Sequence[int]
    zeroed_memory: Callable[[int], Any]


@cache
def _runner() -> Runner:
    target = host()
    addresses = target.load_text(runner_text(target), "ggjit_run", "ggjit_serve")
    # ctypes releases the GIL around a call through CFUNCTYPE.
    run, serve = (ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * n)(at) for n, at in zip((4, 3), addresses, strict=True))
    return Runner(run, serve, machine.waiting_functions(), partial(machine.map_memory, huge=False))


class Pool:
    """The thread that calls `run`, and `threads - 1` workers or as many as the system allows."""

    def __init__(self, threads: int, runner: Runner | None = None) -> None:
        runner = runner or _runner()
        self._run, self._serve = runner.run, runner.serve
        header = (2 + -(-threads // GROUP) * (2 + GROUP)) * LINE_BYTES
        try:
            words = np.frombuffer(runner.zeroed_memory(header + threads * SCRATCH_BYTES), np.int64)
        except OSError:
            raise process.no_memory(f"work on {threads} threads") from None
        words[[FIRST_STEP, YIELD, SLEEP]] = 1, *runner.waiting_functions
        self._words, self._address = words.data, words.ctypes.data
        self._scratch = self._address + header
        self._busy = process.rlock()  # a signal handler may compute, just before or after the native call
        self._closing = False
        self._wakeups: list[threading.Lock] = []  # a worker sleeps while its lock is held
        self._workers: list[threading.Thread] = []
        for me in range(1, threads):
            wakeup = threading.Lock()
            worker = threading.Thread(target=self._work, args=(me, wakeup), name=f"ggjit-{me}", daemon=True)
            if not process.start_thread(worker):
                break
            self._wakeups.append(wakeup)
            self._workers.append(worker)
        self.threads = 1 + len(self._workers)

    def _work(self, me: int, wakeup: threading.Lock) -> None:
        while wakeup.acquire() and not self._closing:
            self._serve(self._address, me, self._scratch + me * SCRATCH_BYTES)

    def _wake_workers(self, threads: int) -> None:
        for wakeup in self._wakeups[: threads - 1]:
            if wakeup.locked():
                wakeup.release()

    def run(self, table: int, steps: int, profile: bool = False, threads: int | None = None) -> float:
        """Runs the steps on the first `threads` of the pool, or on all, and returns the seconds that they took.

        With `profile`, each step's clock ticks are added to its last word.
        """
        threads = min(threads or self.threads, self.threads)
        with self._busy:
            start = perf_counter()
            try:
                self._words[THREADS] = self._words[COMING] = threads
                self._words[PROFILING] = profile
                self._wake_workers(threads)
                self._run(self._address, table, steps, self._scratch)
            finally:
                self._words[COMING] = 0
            return perf_counter() - start

    def run_alone(self, table: int, steps: int) -> None:
        """`run` for a pool of one thread, which has nobody to wake."""
        with self._busy:
            self._words[THREADS], self._words[PROFILING] = 1, 0
            self._run(self._address, table, steps, self._scratch)

    def close(self) -> None:
        with self._busy:  # a job that another thread has in flight ends first
            self._closing = True
            self._wake_workers(self.threads)
        for worker in self._workers:
            worker.join()


_pools: dict[int, Pool] = {}
_starting = process.rlock()


def pool(threads: int) -> Pool:
    """The shared pool of this size, capped at the cgroup's CPU quota, which extra threads would waste by spinning."""
    if found := _pools.get(threads):
        return found
    with _starting:
        if threads not in _pools:
            _pools[threads] = Pool(min(threads, machine.cpu_quota() or threads))
        return _pools[threads]


@atexit.register
def _close_pools() -> None:
    for each in list(_pools.values()):
        each.close()


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_pools.clear)
