"""Every call to the operating system that differs between Linux, macOS and Windows.

In order: processors, memory, files, and the libraries and drivers that are loaded.
"""

import contextlib
import ctypes
import math
import mmap
import os
import re
import struct
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

SAME_CLASS = 0.8  # of a core's speed. Favoured cores lead by up to a tenth, and compact ones trail by about a third.


def usable_cores() -> int:
    """Physical cores that this process may run on, within its container's quota."""
    return thread_counts()[-1]


def thread_counts() -> list[int]:
    """How many usable cores are of the fastest class, of the two fastest, and so on. Most processors have one class."""
    cores = sorted(_physical_cores(), reverse=True) or [(0, 0)] * (os.cpu_count() or 1)
    usable, counts, best = min(len(cores), cpu_quota() or len(cores)), [], cores[0]
    for count, core in enumerate(cores[:usable]):
        if core[0] < best[0] or core[1] < SAME_CLASS * best[1]:
            counts.append(count)
            best = core
    return [*counts, usable]


def _physical_cores() -> list[tuple[int, int]]:
    """The class and the speed of each. Higher is faster, and what the system does not say is 0."""
    if sys.platform == "darwin":  # it has no affinity, and no levels before macOS 12
        levels = [_sysctl(f"hw.perflevel{level}.physicalcpu") for level in range(_sysctl("hw.nperflevels"))]
        return [(-level, 0) for level, count in enumerate(levels or [_sysctl("hw.physicalcpu")]) for _ in range(count)]
    if sys.platform == "win32":
        return _windows_cores(ctypes.windll.kernel32)
    return _linux_cores() if hasattr(os, "sched_getaffinity") else []


def _linux_cores() -> list[tuple[int, int]]:
    def about(cpu: int, name: str) -> str:
        return _read(f"/sys/devices/system/cpu/cpu{cpu}/{name}")

    cpus = {about(cpu, "topology/thread_siblings_list") or cpu: cpu for cpu in os.sched_getaffinity(0)}.values()
    classes: dict[int, int] = {}
    for rank, name in enumerate(("lowpower", "atom", "core")):  # Intel's hybrids have a performance monitor for each
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", _read(f"/sys/devices/cpu_{name}/cpus")):
            classes |= dict.fromkeys(range(int(first), int(last or first) + 1), rank)
    # Arm states each core's capacity. Most x86 kernels give all the same, and AMD's compact cores differ only in clock.
    for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        speeds = [int(text) if (text := about(cpu, name)).isdigit() else 0 for cpu in cpus]
        if len(set(speeds)) > 1:
            break
    return [(classes.get(cpu, 0), speed) for cpu, speed in zip(cpus, speeds, strict=True)]


def _windows_cores(kernel32: Any) -> list[tuple[int, int]]:
    size, mine, every = ctypes.c_uint32(), ctypes.c_size_t(), ctypes.c_size_t()
    kernel32.GetLogicalProcessorInformationEx(0, None, ctypes.pointer(size))  # 0 asks for a record of each core
    records = ctypes.create_string_buffer(size.value)
    if not kernel32.GetLogicalProcessorInformationEx(0, records, ctypes.pointer(size)):
        return []
    kernel32.GetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.pointer(mine), ctypes.pointer(every))
    cores, at = [], 0
    while at < size.value:
        length, efficiency_class, mask, group = struct.unpack_from("<4xIxB22xQH", records, at)
        # A process with an affinity lives in one group of 64 processors. The first stands for it.
        if mine.value == every.value or (group == 0 and mask & mine.value):
            cores.append((efficiency_class, 0))
        at += length
    return cores


def cpu_quota() -> int | None:
    """The cores' worth of time, rounded up, that the tightest of this process's cgroups and their parents allows."""
    shares = []
    for folder in _cgroups("cpu"):
        words = _read(f"{folder}/cpu.max").split() or [_read(f"{folder}/cpu.cfs_{n}_us") for n in ("quota", "period")]
        if len(words) == 2 and all(map(str.isdigit, words)):  # no limit is "max" in version 2, and -1 in version 1
            shares.append(math.ceil(int(words[0]) / int(words[1])))
    return min(shares, default=None)


def arm_extensions() -> dict[str, bool]:
    """Whether this Arm processor has each int8 extension, by LLVM's names. LLVM does not ask for them everywhere."""
    if sys.platform == "darwin":
        # Every Apple processor has dotprod, but macOS 11 has no name for it.
        return {"dotprod": True, "i8mm": bool(_sysctl("hw.optional.arm.FEAT_I8MM"))}
    if sys.platform == "win32":
        present = ctypes.windll.kernel32.IsProcessorFeaturePresent
        # PF_ARM_V82_DP, PF_ARM_V82_I8MM, and PF_ARM_SVE_I8MM, which implies it and which Windows has known for longer
        return {"dotprod": bool(present(43)), "i8mm": bool(present(66) or present(57))}
    lines = re.findall(r"^Features\s*:(.*)$", _read("/proc/cpuinfo"), re.MULTILINE) or [""]
    common = set.intersection(*(set(line.split()) for line in lines))  # a thread may move to any core
    return {"dotprod": "asimddp" in common, "i8mm": "i8mm" in common}


def largest_cache() -> int:
    """Bytes in all of the processors' outermost caches; 0 if the system does not say."""
    if sys.platform == "darwin":
        return max(_sysctl("hw.l3cachesize"), _sysctl("hw.l2cachesize"))
    caches = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index3")
    sizes = {_read(f"{each}/shared_cpu_list"): _read(f"{each}/size").removesuffix("K") for each in caches}
    return sum(1024 * int(size) for size in sizes.values() if size.isdigit())


def waiting_functions() -> list[int]:
    """The addresses of two C functions: one lets another thread have this core, and one sleeps some microseconds."""
    if sys.platform == "win32":  # its shortest sleep can take 16 ms
        functions = [ctypes.windll.kernel32.SwitchToThread] * 2
    else:
        functions = [ctypes.CDLL(None).sched_yield, ctypes.CDLL(None).usleep]
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


def map_memory(nbytes: int, huge: bool) -> mmap.mmap:
    """Maps zeroed pages, which take memory only once touched. `huge` pages save TLB misses when weights are read."""
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes)
    return _advised(mmap.mmap(-1, _rounded(nbytes, huge), flags=mmap.MAP_PRIVATE), huge)


def remap_memory(memory: mmap.mmap, nbytes: int, huge: bool) -> None:
    """Resizes what `map_memory` gave, perhaps at another address. Only Linux can, and it copies nothing."""
    memory.resize(_rounded(nbytes, huge))
    _advised(memory, huge)


def _rounded(nbytes: int, huge: bool) -> int:
    """Linux aligns a mapping for huge pages only if its size is a multiple of them."""
    return nbytes + (-nbytes % (2 << 20) if huge else 0)


def _advised(memory: mmap.mmap, huge: bool) -> mmap.mmap:
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # the kernel was built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def can_map(nbytes: int) -> bool:
    """Whether this process has that much address space left."""
    try:
        map_memory(nbytes, huge=False).close()
    except (OSError, OverflowError):
        return False
    return True


def has_room(nbytes: int) -> bool:
    """Whether this process has both the address space and the free memory for that many more bytes."""
    return can_map(nbytes) and ((free := _free_in_machine()) is None or nbytes <= free)


def free_memory() -> int | None:
    """Bytes that this process could still fill, within its container's limit and its own. None if nothing says."""
    if sys.platform == "darwin":  # it swaps and compresses as needed
        return _sysctl("hw.memsize") or None
    if sys.platform == "win32":
        status = ctypes.create_string_buffer(struct.pack("<I", 64), 64)
        known = ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return struct.unpack_from("<32xQ", status)[0] if known else None  # what can still be committed
    limits = [_free_in_machine()]
    for folder in _cgroups("memory"):
        for names in (("max", "current"), ("limit_in_bytes", "usage_in_bytes")):
            most, used = (_read(f"{folder}/memory.{name}") for name in names)
            if most.isdigit() and used.isdigit():  # the page cache counts as used, but can be reclaimed
                stat = _read(f"{folder}/memory.stat")
                files = dict(re.findall(r"^(?:total_)?((?:in)?active)_file (\d+)$", stat, re.MULTILINE))
                limits.append(int(most) - int(used) + sum(map(int, files.values())))
    for name, column in (("address space", 0), ("data size", 5)):
        if limit := _own_limit(name):
            limits.append(limit - mmap.PAGESIZE * int(_read("/proc/self/statm").split()[column]))
    return min((max(each, 0) for each in limits if each is not None), default=None)


def _own_limit(name: str) -> int | None:
    found = re.search(rf"^Max {name} +(\d+)", _read("/proc/self/limits"), re.MULTILINE)
    return int(found[1]) if found else None


def limit_arenas() -> None:
    """If address space is limited, has new threads share a heap. glibc would reserve 64 MiB for each, for good."""
    if _own_limit("address space") and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(-8, 1)  # M_ARENA_MAX


def _free_in_machine() -> int | None:
    found = dict(re.findall(r"^(MemAvailable|SwapFree): +(\d+) kB", _read("/proc/meminfo"), re.MULTILINE))
    return 1024 * sum(map(int, found.values())) if "MemAvailable" in found else None


def release_pages(mapping: mmap.mmap, offset: int, nbytes: int) -> None:
    """Drops part of a read-only file mapping from this process's memory. Reading it again maps it again."""
    start = offset - offset % mmap.PAGESIZE
    if nbytes and hasattr(mmap, "MADV_DONTNEED"):
        with contextlib.suppress(OSError):  # the program has locked its memory
            mapping.madvise(mmap.MADV_DONTNEED, start, offset + nbytes - start)


def open_shared(path: str, flags: int) -> int:
    """An `opener` for reading that lets the file be renamed meanwhile, which on Windows `os.open` does not."""
    if sys.platform != "win32":
        return os.open(path, flags)
    import msvcrt

    create = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    create.restype = ctypes.c_ssize_t
    # GENERIC_READ; shared for reading, writing and deleting; OPEN_EXISTING
    handle = create(os.fspath(path), ctypes.c_uint32(1 << 31), 7, None, 3, 0, None)
    if handle == -1:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, flags)


def replace_file(new: Path, target: Path) -> None:
    """`os.replace`, also for a mapped file. Windows lets one be renamed but not replaced, so there it is moved aside,
    and is deleted when its last user closes it."""
    try:
        os.replace(new, target)
    except PermissionError:
        if not hasattr(os, "O_TEMPORARY") or not target.is_file():
            raise
        os.rename(target, aside := new.with_suffix(".old"))
        try:
            os.replace(new, target)
        except BaseException:
            os.rename(aside, target)
            raise
        with contextlib.suppress(OSError):
            aside.chmod(0o666)  # a read-only file cannot be deleted
            os.close(os.open(aside, os.O_RDONLY | os.O_TEMPORARY))


def may_have_gpu() -> bool:
    """False only where there is surely none. Asking the drivers takes up to seconds."""
    files = ("dri/render*", "nvidia*", "dxg", "kfd", "mali*", "kgsl*", "nvhost*")
    return sys.platform != "linux" or any(any(Path("/dev").glob(pattern)) for pattern in files)


def unique_llvms() -> set[str]:
    """The paths of the GCC-built copies of LLVM in this process.

    Their "unique" symbols are shared across versions, so a second copy would use the first one's tables and abort.
    """
    paths = set(re.findall(r"/.*/libLLVM[^/\s]*$", _read("/proc/self/maps"), re.MULTILINE))

    def has_unique_symbols(path: str) -> bool:
        with open(path, "rb") as file:
            return file.read(8)[7] == 3  # the ELF header's mark for GNU extensions

    return set(filter(has_unique_symbols, paths))


def release_code(library: str) -> None:
    """Drops a loaded library's instructions from this process's memory. Running them maps them again."""
    pattern = rf"^(\w+)-(\w+) r-xp .*/{re.escape(library)}[^/\s]*$"  # nothing was written to these, so nothing is lost
    for start, stop in re.findall(pattern, _read("/proc/self/maps"), re.MULTILINE):
        first, size = ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(int(stop, 16) - int(start, 16))
        ctypes.CDLL(None).madvise(first, size, mmap.MADV_DONTNEED)


def _cgroups(controller: str) -> Iterator[PurePosixPath]:
    """The folders of this process's groups, and of their parents as far up as is mounted."""
    paths: dict[str, PurePosixPath] = {}
    for controllers, path in re.findall(r"^\d+:([^:\n]*):(.*)$", _read("/proc/self/cgroup"), re.MULTILINE):
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))  # version 2 names no controller
    mounts = re.findall(r"^\S+ \S+ \S+ (\S+) (\S+) .* - cgroup(2?) \S+ (\S+)$", _read("/proc/self/mountinfo"), re.M)
    for root, point, second, options in mounts:
        path = paths.get("" if second else controller)
        if path and (second or controller in options.split(",")):
            root, point = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), each) for each in (root, point))
            inner = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
            yield from (point / each for each in (inner, *inner.parents))


def _sysctl(name: str) -> int:
    """0 for a name that this macOS does not know."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.pointer(value), ctypes.pointer(size), None, ctypes.c_size_t())
    return value.value


def _read(path: str) -> str:
    try:
        return Path(path).read_text("utf-8", "surrogateescape").strip()
    except OSError:
        return ""
