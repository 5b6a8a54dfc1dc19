"""Persistent worker threads. They spin in native code (runner.ll) while work keeps coming, and else sleep in Python."""

from __future__ import annotations

import atexit
import ctypes
import hashlib
import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ggjit.backends import system
from ggjit.backends.cache import cached
from ggjit.backends.cpu.render import SCRATCH_BYTES
from ggjit.backends.cpu.target import Target, host

THREADS, YIELD, COMING, FIRST_STEP, PROFILING = 0, 1, 2, 6, 8  # words of the pool's first line
LINE_BYTES = 128
TUNING = {
    "CHUNKS_PER_THREAD": 8,  # more balance uneven cores better; each costs an atomic operation and a call
    "PATIENCE": 8,  # turns of waiting before a thread takes another's chunks, so that short steps stay where they are
    "TURNS_BEFORE_SLEEP": 100_000,  # a few milliseconds: longer than Python takes between two tokens
}


def runner_text(target: Target) -> str:
    pause = ("llvm.x86.sse2.pause", "", "") if target.is_x86 else ("llvm.aarch64.isb", "i32", "i32 15")
    text = (Path(__file__).parent / "runner.ll").read_text()
    for name, value in {"PAUSE_TYPE": pause[1], "PAUSE_ARGUMENT": pause[2], "PAUSE": pause[0], **TUNING}.items():
        text = text.replace(name, str(value))
    return text


@cache
def _runner() -> tuple[Any, Any]:
    target = host()
    text = runner_text(target)
    code = cached(target.key, hashlib.sha256(text.encode()).hexdigest(), lambda: target.assemble(text))
    run, serve = target.load(code, "ggjit_run", "ggjit_serve")
    # ctypes releases the GIL around a call through CFUNCTYPE.
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(run), ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(serve)


class Pool:
    """`threads - 1` workers and the thread that calls `run`."""

    def __init__(self, threads: int) -> None:
        self._run, self._serve = _runner()
        header = (3 + threads) * LINE_BYTES
        self._words = np.frombuffer(system.map_memory(header + threads * SCRATCH_BYTES, huge=False), np.int64)
        self._words[[THREADS, YIELD, FIRST_STEP]] = threads, system.yield_address(), 1
        self._address = self._words.ctypes.data
        self._scratch = self._address + header
        self._busy = threading.Lock()
        self._closing = False
        self._bells = [threading.Lock() for _ in range(threads - 1)]  # a worker sleeps while its bell is locked
        self._workers = [
            threading.Thread(target=self._work, args=(me, bell), name=f"ggjit-{me}", daemon=True)
            for me, bell in enumerate(self._bells, 1)
        ]
        for worker in self._workers:
            worker.start()

    def _work(self, me: int, bell: threading.Lock) -> None:
        while bell.acquire() and not self._closing:
            self._serve(self._address, me, self._scratch + me * SCRATCH_BYTES)

    def _ring(self) -> None:
        for bell in self._bells:
            if bell.locked():
                bell.release()

    def run(self, table: int, steps: int, profile: bool = False) -> None:
        with self._busy:
            try:
                self._words[COMING], self._words[PROFILING] = 1, profile
                self._ring()
                self._run(self._address, table, steps, self._scratch)
            finally:
                self._words[COMING] = 0

    def close(self) -> None:
        with self._busy:  # a job that another thread has in flight ends first
            self._closing = True
            self._ring()
        for worker in self._workers:
            worker.join()


_pools: dict[int, Pool] = {}
_starting = threading.Lock()


def pool(threads: int) -> Pool:
    with _starting:
        if threads not in _pools:
            _pools[threads] = Pool(threads)
        return _pools[threads]


@atexit.register
def _close_pools() -> None:
    for each in _pools.values():
        each.close()


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_pools.clear)
