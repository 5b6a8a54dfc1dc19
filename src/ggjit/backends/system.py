"""Every call to the operating system that differs between Linux, macOS and Windows."""

import contextlib
import ctypes
import math
import mmap
import os
import re
import sys
from pathlib import Path


def usable_cores() -> int:
    """Physical cores that this process may run on, within its container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    allowed = os.sched_getaffinity(0)
    count = len({_read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed})
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    return min(count, math.ceil(int(quota) / int(period))) if quota.isdigit() else count


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def may_have_gpu() -> bool:
    """False only where there is surely none. Asking the drivers takes up to seconds."""
    files = ("dri/render*", "nvidia*", "dxg", "kfd", "mali*", "kgsl*", "nvhost*")
    return sys.platform != "linux" or any(any(Path("/dev").glob(pattern)) for pattern in files)


def unique_llvms() -> set[str]:
    """The copies of LLVM in this process that GCC built. Their "unique" symbols are shared whatever their versions,
    so the second to be loaded uses the first one's tables, and aborts."""
    paths = set(re.findall(r"/.*/libLLVM[^/\s]*$", _read("/proc/self/maps"), re.MULTILINE))

    def has_unique_symbols(path: str) -> bool:
        with open(path, "rb") as file:
            return file.read(8)[7] == 3  # the ELF header's mark for GNU extensions

    return set(filter(has_unique_symbols, paths))


def yield_address() -> int:
    """A C function of no arguments that lets another thread have this core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def map_memory(nbytes: int, huge: bool) -> mmap.mmap:
    """Zeroed pages, which take memory only once they are touched. Huge ones spare the TLB when weights stream by."""
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes)
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # the kernel was built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def has_room(nbytes: int) -> bool:
    """Whether this process could take, and fill, that much more memory."""
    try:
        map_memory(nbytes, huge=False).close()
    except (OSError, OverflowError):
        return False
    available = re.search(r"MemAvailable: +(\d+) kB", _read("/proc/meminfo"))
    return available is None or nbytes <= 1024 * int(available[1])


def release_pages(mapping: mmap.mmap, offset: int, nbytes: int) -> None:
    """Drops part of a read-only file mapping from this process's memory. Reading it again maps it again."""
    start = offset - offset % mmap.PAGESIZE
    if nbytes and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED, start, offset + nbytes - start)
