"""Installs the SIGBUS handler in sigbus.ll, so that reading a mapped file that was truncated does not crash."""

from __future__ import annotations

import ctypes
import signal
import struct
import sys
from functools import cache
from pathlib import Path

import numpy as np

from ggjit.backends.cpu.target import host
from ggjit.backends.mappings import MappedFile
from ggjit.system import machine, process

USED, FUNCTIONS, EARLIER, ENTRIES, ENTRY_WORDS = 0, 1, 4, 32, 3  # the list's layout, as sigbus.ll describes it
MAX_MAPPINGS = 1 << 14  # at once; further ones are only checked before and after they are read
SA_SIGINFO = 4

_lock = process.lock()


class _Handler:
    def __init__(self) -> None:
        text, libc = Path(__file__).with_name("sigbus.ll").read_text(), ctypes.CDLL(None)
        give_list, handle = host().load_text(text, "ggjit_bus_list", "ggjit_bus")
        words = np.frombuffer(machine.map_memory(8 * (ENTRIES + ENTRY_WORDS * MAX_MAPPINGS), huge=False), np.int64)
        process.never_free(words)
        functions = libc.mmap, libc.sigaction, libc["raise"]
        words[FUNCTIONS:EARLIER] = [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions]
        ctypes.CFUNCTYPE(None, ctypes.c_int64)(give_list)(words.ctypes.data)
        action = struct.pack("Q128xi12x", handle, SA_SIGINFO)  # glibc's and musl's, on x86-64 and on Arm
        libc.sigaction(signal.SIGBUS, action, ctypes.c_void_p(words[EARLIER:].ctypes.data))
        self._words, self._free = words.data, list[int]()

    def add(self, mapping: MappedFile) -> None:
        words = self._words
        if self._free:
            at = self._free.pop()
        elif words[USED] < MAX_MAPPINGS:
            at = ENTRIES + ENTRY_WORDS * words[USED]
            words[USED] += 1
        else:
            return
        words[at], words[at + 2] = np.frombuffer(mapping, np.uint8).ctypes.data, 0
        words[at + 1] = len(mapping)

        def remove() -> None:
            words[at + 1] = 0
            self._free.append(at)

        mapping.faulted, mapping.before_unmapping = (lambda: bool(words[at + 2])), remove


@cache
def _handler() -> _Handler:
    return _Handler()


def guard(mapping: MappedFile) -> None:
    """Adds a mapping to the handler's list, on Linux. Windows does not let a mapped file be truncated."""
    if mapping.faulted is None and sys.platform == "linux" and (host().is_x86 or host().is_arm):
        with _lock:
            if mapping.faulted is None:
                _handler().add(mapping)
