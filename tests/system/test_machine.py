"""What is found out about a machine, from the files and the calls of made-up ones."""

import ctypes
import struct
from types import SimpleNamespace

import pytest

from ggjit.backends.cpu import target
from ggjit.system import machine

V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = """35 25 0:31 {root} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset
36 25 0:32 {root} /sys/fs/cgroup/cpu,cpuacct rw master:9 - cgroup cgroup rw,cpu,cpuacct
37 25 0:33 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"""


@pytest.fixture
def linux(monkeypatch):
    """The files of a machine with 8 cores of 2 threads each."""
    files = {f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)}
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(machine, "_read", lambda path: files.get(path, ""))
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    return files


@pytest.mark.parametrize(("allowed", "cores"), [(range(16), 8), ({0, 8}, 1), ({0, 1, 9, 10}, 3), ({20, 21}, 2)])
def test_threads_of_one_core_count_once(linux, monkeypatch, allowed, cores):
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: set(allowed))
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("group", "limits", "cores"),
    [
        ("/", {"": "max 100000"}, 8),
        ("/", {"": "150000 100000"}, 2),
        ("/", {"": "1000 100000"}, 1),
        ("/", {"": "1200000 100000"}, 8),
        ("/pods/a/b", {"/pods/a/b": "max 100000", "/pods/a": "300000 100000", "/pods": "500000 100000"}, 3),
        ("/pods/a/b", {"/pods/a/b": "100000 50000", "/pods/other": "100000 100000"}, 2),
    ],
)
def test_the_tightest_quota_of_version_2_holds(linux, group, limits, cores):
    linux.update({f"/sys/fs/cgroup{path}/cpu.max": limit for path, limit in limits.items()})
    linux.update({"/proc/self/cgroup": f"0::{group}", "/proc/self/mountinfo": V2})
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("root", "limits", "cores"),
    [
        ("/", {"": -1, "/docker": -1, "/docker/c 1": -1}, 8),
        ("/", {"": -1, "/docker": 400000, "/docker/c 1": -1}, 4),
        ("/docker", {"": -1, "/c 1": 250000}, 3),
        (r"/docker/c\0401", {"": 200000}, 2),  # a container is shown only its own group
        ("/elsewhere", {"": 500000}, 5),
    ],
)
def test_the_tightest_quota_of_version_1_holds(linux, root, limits, cores):
    for path, quota in limits.items():
        linux[f"/sys/fs/cgroup/cpu,cpuacct{path}/cpu.cfs_quota_us"] = str(quota)
        linux[f"/sys/fs/cgroup/cpu,cpuacct{path}/cpu.cfs_period_us"] = "100000"
    linux["/proc/self/cgroup"] = "5:cpu,cpuacct:/docker/c 1\n3:cpuset:/other\n0::/"
    linux["/proc/self/mountinfo"] = V1.format(root=root)
    assert machine.usable_cores() == cores


def pretend(monkeypatch, platform, **functions):
    library = SimpleNamespace(**functions)
    calls = {"CDLL": lambda _: library, "windll": SimpleNamespace(kernel32=library)}
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(machine, "ctypes", SimpleNamespace(**vars(ctypes) | calls))
    monkeypatch.setattr(machine, "_read", lambda _: "")


def macos(monkeypatch, values):
    def sysctlbyname(name, value, *_):
        if name.decode() in values:
            ctypes.memmove(value, struct.pack("<i", values[name.decode()]), 4)

    pretend(monkeypatch, "darwin", sysctlbyname=sysctlbyname)


def test_cores_on_macos(monkeypatch):
    macos(monkeypatch, {"hw.physicalcpu": 6, "hw.logicalcpu": 12})
    assert machine.usable_cores() == 6


@pytest.mark.parametrize(("affinity", "cores"), [(0x3F, 4), (0x03, 1), (0x16, 3)])
def test_cores_on_windows(monkeypatch, affinity, cores):
    # Relationship, size, flags, efficiency class, reserved, count of groups, then a GROUP_AFFINITY
    records = b"".join(struct.pack("<IIBB20xHQH6x", 0, 48, 0, 0, 1, mask, 0) for mask in (0x03, 0x0C, 0x10, 0x20))

    def information(_, into, size):
        size.contents.value = len(records)
        return into is not None and ctypes.memmove(into, records, len(records))

    def masks(_, mine, every):
        mine.contents.value, every.contents.value = affinity, 0x3F

    pretend(monkeypatch, "win32", GetLogicalProcessorInformationEx=information, GetProcessAffinityMask=masks)
    assert machine.usable_cores() == cores


def chosen(monkeypatch, triple, flags):
    """The instructions for one token and whether there are any for two, where LLVM itself finds `flags`."""
    monkeypatch.setattr("llvmlite.binding.get_process_triple", lambda: triple)
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_features", lambda: flags)
    found = target.host.__wrapped__()
    return found.dot, "dot_pair" in found.caps.features


@pytest.mark.parametrize(
    ("cores", "expected"),
    [
        (["fp asimd crc32"], ("neon", False)),
        (["fp asimd atomics asimddp"] * 2, ("dotprod", False)),
        (["fp asimd asimddp sve svei8mm i8mm bf16"] * 2, ("dotprod", True)),
        (["fp asimd asimddp i8mm", "fp asimd asimddp"], ("dotprod", False)),
    ],
)
def test_arm_extensions_on_linux(linux, monkeypatch, cores, expected):
    linux["/proc/cpuinfo"] = "\n".join(f"processor\t: {n}\nFeatures\t: {each}\n" for n, each in enumerate(cores))
    assert chosen(monkeypatch, "aarch64-unknown-linux-gnu", {"neon": True}) == expected


@pytest.mark.parametrize("i8mm", [None, 0, 1])
def test_arm_extensions_on_macos(monkeypatch, i8mm):
    macos(monkeypatch, {} if i8mm is None else {"hw.optional.arm.FEAT_I8MM": i8mm})
    assert chosen(monkeypatch, "arm64-apple-darwin23.1.0", {}) == ("dotprod", i8mm == 1)


@pytest.mark.parametrize(("present", "expected"), [((), ("neon", False)), ((43, 66), ("dotprod", True))])
def test_arm_extensions_on_windows(monkeypatch, present, expected):
    pretend(monkeypatch, "win32", IsProcessorFeaturePresent=present.__contains__)
    assert chosen(monkeypatch, "aarch64-pc-windows-msvc", {}) == expected


@pytest.mark.parametrize(("vex", "evex", "expected"), [(0, 0, "avx2"), (1, 0, "avxvnni"), (1, 1, "avx512vnni")])
def test_x86_takes_the_best_that_is_switched_on(monkeypatch, vex, evex, expected):
    flags = {"ssse3": True, "avx2": True, "avxvnni": vex, "avx512vnni": evex}
    assert chosen(monkeypatch, "x86_64-pc-windows-msvc", flags) == (expected, False)
